"""The step is found, and a planted fault with it, however the loop and its batches are written."""

import textwrap

import pytest
import torch
from experimenting import checked
from planted import LANGUAGE, assert_finds, coverage

from gradsleuth.experiments import one_batch
from gradsleuth.interventions import step

PADDING = "loss/counts-padding"
UPDATE = "optimizer.step(); optimizer.zero_grad()"

LOOPS = {
    "scaler": """
        scaler = torch.amp.GradScaler("cpu")
        for ids, labels in data:
            scaler.scale(token_loss(model(ids), labels)).backward()
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
        """,
    "closure on global variables": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        for ids, labels in data:
            def closure():
                optimizer.zero_grad()
                loss = token_loss(model(ids), labels)
                loss.backward()
                return loss
            optimizer.step(closure)
        """,
    "two passes for each update": f"""
        for ids, labels in data:
            token_loss(model(ids), labels).backward()
            with torch.no_grad():
                moves = [0.01 * p.grad for p in model.parameters()]
                torch._foreach_add_(list(model.parameters()), moves)
            optimizer.zero_grad()
            token_loss(model(ids), labels).backward()
            with torch.no_grad():
                torch._foreach_sub_(list(model.parameters()), moves)
            {UPDATE}
        """,
    "the rarer of two losses, through one helper": """
        critic = nn.Linear(8, 3)
        def update(loss, optimizer):
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        other = torch.optim.SGD(critic.parameters(), lr=0.1)
        for step, ((ids, labels), (x, y)) in enumerate(zip(data, batches)):
            update(loss_fn(critic(x), y), other)
            if step % 3 == 0:
                update(token_loss(model(ids), labels), optimizer)
        """,
    "a worker thread": f"""
        from concurrent.futures import ThreadPoolExecutor
        def train():
            for ids, labels in data:
                token_loss(model(ids), labels).backward()
                {UPDATE}
        ThreadPoolExecutor(1).submit(train).result()
        """,
    "a search": f"""
        def trial(rate):
            net = copy.deepcopy(model)
            optimizer = torch.optim.SGD(net.parameters(), lr=rate)
            for ids, labels in data[:10]:
                token_loss(net(ids), labels).backward()
                {UPDATE}
        for rate in (0.1, 0.2, 0.3):
            trial(rate)
        """,
    "rows that are looked up in the model's call": f"""
        table = torch.randint(1, 20, (240, 12)) * (torch.arange(12) < torch.randint(3, 13, (240, 1)))
        masks, answers = table > 0, table * 7 % 20
        net = lambda ids, mask: model(ids)
        for rows in torch.randperm(240).split(6):
            token_loss(net(table[rows], masks[rows]), answers.long()[rows]).backward()
            {UPDATE}
        """,
    "an earlier call that the loss does not use": f"""
        def act():
            return model(torch.tensor([1])).argmax()
        for step in range(40):
            act()
            ids, labels = data[step]
            token_loss(model(ids), labels).backward()
            {UPDATE}
        """,
    "a statement of several lines": f"""
        for ids, labels in data:
            loss = (
                token_loss(model(ids), labels)
            )
            loss.backward()
            {UPDATE}
        """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_padding_in_the_loss_is_found_in_any_loop(loop):
    code = LANGUAGE + textwrap.dedent(LOOPS[loop])
    assert_finds(code.replace("IGNORED", "-100"), PADDING, steps=(8, 38))
    fixed = checked(code.replace("IGNORED", "0"), steps=(8, 38))
    assert not fixed.findings
    assert coverage(fixed, PADDING).status == "passed"
    assert coverage(fixed, "loss/depends-on-accumulation").status == "not_applicable"


def test_two_steps_are_enough_and_class_weights_are_no_part_of_the_batch():
    loop = """
        weights = torch.ones(20)
        for ids, labels in data[:2]:
            scores = model(ids).transpose(1, 2)
            nn.functional.cross_entropy(scores, labels, weights).backward()  # here
        """
    assert_finds(LANGUAGE.replace("# here", "") + textwrap.dedent(loop), PADDING, steps=(1, 2))


def test_a_gan_draws_nothing_and_both_losses_are_tested():
    run = checked("""
        generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (critic, generator))
        for real, _ in batches:
            noise = torch.randn(len(real), 4)
            fake = generator(noise)
            first.zero_grad()
            (critic(fake.detach()).mean() - critic(real).mean()).backward()
            first.step()
            second.zero_grad()
            (-critic(fake).mean()).backward()
            second.step()
        """)
    assert not run.findings
    assert coverage(run, "model/ignores-input").detail.count("for the loss of") == 2


def test_a_generator_has_no_data_to_pad_or_reorder():
    code = """
        for _ in range(30):
            model(torch.randn(16, 8)).square().mean().backward()
        """
    run = checked(code, select=["model/reads-padding", "data/order-matters"])
    assert [each.status for each in run.coverage] == ["not_applicable"] * 2


def test_the_buffers_of_a_model_whose_method_is_called_are_put_back():
    code = """
        model.register_buffer("calls", torch.zeros(()))
        for x, y in batches:
            loss_fn(model.forward(x) * model.calls.add_(1), y).backward()
        """
    assert checked(code, select=["numerics/not-repeatable"]).coverage[0].status == "passed"


def test_a_count_from_before_the_step_follows_the_batch():
    run = checked(
        LANGUAGE.replace("IGNORED", "0")
        + textwrap.dedent("""
            def accumulate(ids, labels, count, total):
                (token_loss(model(ids), labels) * count / total).backward()
            for window in zip(data[::2], data[1::2]):
                window = [window[0], [each[:3, :4] for each in window[1]]]
                counts = [int(labels.count_nonzero()) for _, labels in window]
                for (ids, labels), count in zip(window, counts):
                    accumulate(ids, labels, count, sum(counts))
                optimizer.step(); optimizer.zero_grad()
            """)
    )
    assert not run.findings
    assert coverage(run, "loss/depends-on-accumulation").status == "passed", coverage(
        run, "loss/depends-on-accumulation"
    )


def test_rows_are_not_doubled_under_a_number_that_may_be_the_batch_size():
    run = checked(
        """
        def train(x, y, size):
            scores = model(x)
            (100 * scores.square().sum() / size + loss_fn(scores, y)).backward()
        for x, y in batches:
            train(x, y, len(x))
        """,
        select=["loss/terms-scale-apart"],
    )
    assert not run.findings
    assert "size, which may be a size of" in coverage(run, "loss/terms-scale-apart").detail


DETECTOR = """
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 4)
        def forward(self, images):
            features = torch.stack([self.conv(each).mean((1, 2)) for each in images], 1)
            return self.head(FEATURES)  # here
    model = Detector()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    samples = [(torch.randn(3, 5 + i % 4, 6), {"boxes": torch.rand(i % 3, 4)}) for i in range(150)]
    loader = torch.utils.data.DataLoader(samples, 5, collate_fn=lambda each: tuple(zip(*each)))
    for images, targets in SOURCE:
        images = [each.float() for each in images]
        boxes = model(images)
        sum((box - target["boxes"]).square().sum() for box, target in zip(boxes, targets)).backward()
        optimizer.step(); optimizer.zero_grad()
    """


@pytest.mark.parametrize("source", ["loader", "[tuple(zip(*samples[i : i + 5])) for i in range(0, 150, 5)]"])
def test_lists_of_images_of_different_sizes(source):
    code = DETECTOR.replace("SOURCE", source)
    assert_finds(code.replace("FEATURES", "features.view(-1, 4)"), "model/reads-other-samples")
    fixed = checked(code.replace("FEATURES", "features.T"))
    assert not fixed.findings
    for name in ("model/reads-other-samples", "data/order-matters", "model/ignores-input"):
        assert coverage(fixed, name).status == "passed", coverage(fixed, name)


def test_a_key_is_quoted_only_if_it_is_in_the_code_or_usual():
    run = checked("""
        private, usual = "".join(reversed("htims_enaj")), "".join(reversed("slebal"))
        for batch in ({private: x, usual: y} for x, y in batches):
            loss_fn(model(batch[private]), batch[usual]).backward()
        """)
    detail = coverage(run, "model/ignores-input").detail
    assert "batch[<key 1>]" in detail and "batch['labels']" in detail


def test_an_underscore_is_no_part_of_the_batch():
    run = checked("""
        for x, y, _ in [(x, y, torch.rand(5)) for x, y in batches]:
            loss_fn(model(x), y).backward()
        """)
    assert coverage(run, "data/order-matters").status == "passed"


def test_no_graph_outlives_its_pass():
    alive, counts = [], []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.append(None)

        def __del__(self):
            alive.pop()

    def pack(tensor):
        counts.append(len(alive))
        return Saved(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
        checked(
            """
            losses = []
            for x, y in batches:
                scores = model(x)
                loss = loss_fn(scores, y)
                losses.append(loss)
                loss.backward()
            """,
            select=["data/order-matters", "model/ignores-input", "model/reads-other-samples"],
        )
    assert max(counts) < counts.index(0, 1)


def test_a_step_that_cuts_its_batch_from_a_corpus_begins_after_that():
    run = checked(
        """
        corpus, state = torch.randint(20, (300, 4)), torch.zeros(1, 4, 16)
        tokens, rnn, head = nn.Embedding(20, 8), nn.GRU(8, 16), nn.Linear(16, 20)
        def get_batch(source, start):
            return source[start : start + 9], source[start + 1 : start + 10].flatten()
        for start in range(0, 280, 9):
            ids, targets = get_batch(corpus, start)
            state = state.detach()
            states, state = rnn(tokens(ids), state)
            loss_fn(head(states).flatten(0, 1), targets).backward()
        """,
        select=["model/reads-later-tokens", "model/reads-other-samples"],
    )
    assert [each.status for each in run.coverage] == ["passed", "passed"], run.coverage


def test_a_layer_whose_forward_is_called_directly_is_tested():
    code = """
        layer = nn.Linear(8, 3)
        for x, y in batches:
            loss_fn(layer.forward(x), y).backward()
        """
    assert checked(code, select=["model/reads-other-samples"]).coverage[0].status == "passed"


def test_a_rollout_is_one_sequence_and_shuffled_samples_are_not():
    code = """
        rnn = nn.LSTM(8, 3)
        for x, y in SOURCE:
            loss_fn(rnn(x[:, None])[0][:, 0], y).backward()  # here
        """
    name, loader = "model/reads-other-samples", "torch.utils.data.DataLoader(list(zip(inputs, labels)), 4, True)"
    assert checked(code.replace("SOURCE", "batches"), select=[name]).coverage[0].status == "not_applicable"
    assert_finds(code.replace("SOURCE", loader), name, select=[name])


def test_an_experiment_that_runs_out_of_time_is_not_done(monkeypatch):
    monkeypatch.setattr(step, "EXPERIMENT_SECONDS", 0)
    monkeypatch.setattr(step, "MIN_PASSES", 5)
    monkeypatch.setattr(one_batch, "SECONDS", 0)
    names = ["gradient/finite-differences", "model/cannot-overfit", "data/order-matters"]
    run = checked("for x, y in batches:\n    train_on(x, y)", select=names)
    assert [coverage(run, name).status for name in names] == ["not_checked", "not_checked", "passed"]
    assert "ended after" in coverage(run, names[0]).detail
