"""What `gradsleuth batch` takes from a program: which calls train or evaluate, and the target of each position."""

import base64

import pytest
import torch
from previewing import pairs, previewed, unusual
from programs import LOOP, execute

from gradsleuth.interventions import preview as preview_run

LANGUAGE = """
F = nn.functional
words = ["<pad>", "<eos>", "q", "r", ":", "a", "b", "c"]
x = torch.tensor([[2, 3, 4, 5, 6, 1, 0], [3, 2, 2, 4, 7, 5, 1]])
y = x.masked_fill(x == 0, -100)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place, self.head = nn.Embedding(8, 6), nn.Embedding(20, 6), nn.Linear(6, 8)
        nn.init.zeros_(self.head.weight)
    def forward(self, ids, fused=False, position_ids=None):
        hidden = (self.embed(ids) + self.place(torch.arange(ids.shape[1])[None])).tanh()
        return hidden if fused else self.head(hidden)
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, targets):
        ctx.shape = hidden.shape
        tiles = [(hidden @ weight[i : i + 4].T).gather(1, (targets[:, None] - i).clamp(0, 3)) for i in (0, 4)]
        return torch.from_numpy(sum(tiles).numpy()[:, 0] + 1)
    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros(ctx.shape), None, None
net = Net()
def loss_of(x, y):
    mask, safe = y[:, 1:] >= 0, y[:, 1:].clamp(min=0)
    {loss}
{change}
loss_of(x, y).backward()
net.eval()
with torch.{mode}():
    loss_of(x, y)
"""
USUAL = "return F.cross_entropy(net(x)[:, :-1].reshape(-1, 8), y[:, 1:].reshape(-1))"
FUSED = """each = Fused.apply(net(x, True)[:, :-1].reshape(-1, 6), net.head.weight, safe.flatten())
    return each.view(2, 6).masked_fill(~mask, 0).sum()"""
LOSSES = {
    "flattened": USUAL,
    "classes second": "return F.cross_entropy(net(x).transpose(1, 2)[:, :, :-1], y[:, 1:], label_smoothing=0.1)",
    "padded labels": "return F.cross_entropy(net(x).view(-1, 8), F.pad(y, (0, 1), value=-100)[:, 1:].flatten())",
    "ignore_index": "return nn.CrossEntropyLoss(ignore_index=0)(net(x)[:, :-1].flatten(0, 1), x[:, 1:].flatten())",
    "selected": "return F.cross_entropy(net(x)[:, :-1][mask], safe[mask])",
    "masked": "return (F.cross_entropy(net(x)[:, :-1].mT, safe, reduction='none') * mask).sum() / mask.sum()",
    "gathered": "return -(net(x)[:, :-1] / 2).log_softmax(-1).gather(-1, safe[..., None]).squeeze(-1)[mask].mean()",
    "indexed": """each = net(x)[:, :-1].reshape(12, 8).softmax(1)[torch.arange(12), safe.flatten()]
    return -(each.log() * mask.flatten()).sum()""",
    "chunked": """chunks = zip(net(x, True)[:, :-1].flatten(0, 1).split(5), y[:, 1:].flatten().split(5))
    return sum(F.cross_entropy(F.linear(a, net.head.weight), b) for a, b in chunks)""",
    "fused": FUSED,
}
CORRECT = "q>r r>: :>a a>b b><eos> <eos>- <pad>~"


def language(loss=USUAL, change="", mode="no_grad"):
    preview = previewed(LANGUAGE.format(loss=loss, change=change, mode=mode))
    return preview.training[0], preview.evaluation[0]


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_every_way_to_write_the_loss_gives_the_same_targets(loss, mode):
    for batch in language(loss, mode=mode):
        (text,) = batch.texts
        assert pairs(text.samples[0]) == CORRECT
        assert "each target is the next input token" in [each.words for each in text.remarks]
        assert not unusual(batch)


@pytest.mark.parametrize("loss", [USUAL, FUSED], ids=["usual", "fused"])
@pytest.mark.parametrize(
    ("change", "shown", "remark"),
    [
        (
            "y[y == 1] = -100",
            "q>r r>: :>a a>b b- <eos>- <pad>~",
            "<eos> is in the input 2 times, and is never a target",
        ),
        ("y = F.pad(y[:, 1:], (0, 1), value=-100)", "q>: r>a :>b a><eos> b- <eos>- <pad>~", "2 positions ahead"),
        ("y[0, 3:] = y[1, 4:] = -100", "q>r r>: :- a- b- <eos>- <pad>~", "in 2 of 2 samples the targets stop before"),
        ("y = x", "q>r r>: :>a a>b b><eos> <eos>><pad> <pad>~", "1 target is padding"),
    ],
    ids=["masked end", "double shift", "prompt alone", "padding"],
)
def test_a_fault_in_the_labels_is_shown_and_remarked_on(loss, change, shown, remark):
    for batch in language(loss, change):
        assert pairs(batch.texts[0].samples[0]) == shown
        assert any(remark in each for each in unusual(batch))


def test_a_shift_of_the_wrong_side_and_a_missing_shift_are_measured():
    training, _ = language("return F.cross_entropy(net(x)[:, 1:].flatten(0, 1), y[:, :-1].flatten())")
    assert pairs(training.texts[0].samples[0]).startswith("q- r>q :>r")
    training, _ = language("return F.cross_entropy(net(x).flatten(0, 1), y.flatten())")
    assert "at its own position" in unusual(training)[0]


def test_an_ignored_prompt_is_not_unusual():
    training, _ = language(change="y[0, :3] = y[1, :4] = -100")
    assert pairs(training.texts[0].samples[0]) == "q- r- :>a a>b b><eos> <eos>- <pad>~"
    assert not unusual(training)


def test_padding_that_nothing_names_is_not_taken_for_an_ignored_answer():
    training, _ = language(change="del words; x[:, 4:] = 0; y[:, 4:] = -100")
    assert pairs(training.texts[0].samples[0]) == "2>3 3>4 4>5 5- 0~ 0~ 0~" and not unusual(training)


def test_a_program_that_has_a_watcher_of_its_own_shows_its_targets():
    preview = previewed("import gradsleuth\nwith gradsleuth.watch(quiet=True):\n    train_on(*batches[0])")
    assert [each.name for each in preview.training[0].tensors] == ["input", "of nll_loss"]


def test_a_sum_that_is_only_logged_does_not_count_as_trained():
    each = "each = F.cross_entropy(net(x)[:, :-1].transpose(1, 2), safe, reduction='none')"
    training, _ = language(f"{each}\n    each.mean().item()\n    return (each * mask).sum()")
    assert pairs(training.texts[0].samples[0]) == CORRECT


def test_a_packed_row_is_split_where_its_positions_start_again():
    packed = "p = torch.tensor([[0, 1, 2, 0, 1, 2, 3]]); x = torch.tensor([[2, 5, 1, 3, 6, 7, 1]])"
    packed += "; y = x.masked_fill(p == 0, -100)"
    training, _ = language(USUAL.replace("net(x)", "net(x, position_ids=p)"), packed)
    assert [*map(pairs, training.texts[0].samples)] == ["q>a a><eos> <eos>-", "r>b b>c c><eos> <eos>-"]
    assert not unusual(training)


@pytest.mark.parametrize(
    ("change", "start", "source"),
    [
        ("stoi = {word: i for i, word in enumerate(words)}; del words", "q>r", "vocabulary of 8 tokens"),
        ("del words", "2>3", "no tokenizer or vocabulary was found"),
        ("other = list('stuvwxyz')", "2>3", "several vocabularies fit"),
    ],
)
def test_ids_are_decoded_only_with_the_one_vocabulary_that_fits(change, start, source):
    (text,) = language(change=change)[0].texts
    assert pairs(text.samples[0]).startswith(start) and source in text.remarks[0].words


RECURRENT = """
ids = torch.arange(36).view(6, 6) * 7 % 40
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(40, 4), nn.LSTM(4, 4, batch_first=FIRST), nn.Linear(4, CLASSES)
    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])
net = Net()
"""


def test_ids_whose_first_axis_is_time_are_read_down_their_columns():
    loss = "loss_fn(net(ids[:-1]).view(-1, 40), ids[1:].flatten()).backward()"
    preview = previewed(RECURRENT + loss, FIRST=False, CLASSES=40)
    assert pairs(preview.training[0].texts[0].samples[0]) == "0>2 2>4 4>6 6>8 8>10"


def test_the_classes_of_a_classifier_and_of_a_tagger_are_not_taken_for_tokens():
    preview = previewed(RECURRENT + "loss_fn(net(ids)[:, -1], ids[:, 1] % 3).backward()", FIRST=True, CLASSES=3)
    (text,) = preview.training[0].texts
    assert not text.has_targets and text.samples[0].title.endswith("with the target 1")
    preview = previewed(RECURRENT + "loss_fn(net(ids).transpose(1, 2), ids % 3).backward()", FIRST=True, CLASSES=3)
    assert pairs(preview.training[0].texts[0].samples[0]).startswith("0>0 7>1 14>2")


def figures(batch):
    return {each.name: "; ".join(remark.words for remark in each.figures) for each in batch.tensors}


def test_images_come_with_their_labels_and_the_figures_that_show_a_missing_normalisation():
    preview = previewed("""
        pixels = torch.zeros(4, 3, 8, 8)
        pixels[:, 0, :4] = 1
        def loader(images):
            data = torch.utils.data.TensorDataset(images, torch.tensor([1, 0, 1, 1]))
            data.classes = ["cat", "dog"]
            return torch.utils.data.DataLoader(data, 4)
        net = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
        for x, y in loader(pixels * 4 - 2):
            loss_fn(net(x), y).backward()
        with torch.no_grad():
            for x, y in loader(pixels):
                net.eval()(x).argmax(1).tolist()
    """)
    training, evaluation = preview.training[0], preview.evaluation[0]
    assert "channel means 0, -2, -2" in figures(training)["input"]
    assert "channel means 0.5, 0, 0" in figures(evaluation)["input"]
    assert "in training, this has mean -1.33 and std 1.49" in figures(evaluation)["input"]
    assert "counts 0 cat: 1, 1 dog: 3" in figures(training)["of nll_loss"]
    assert training.grids[0].labels == evaluation.grids[0].labels == ["1 dog", "0 cat", "1 dog", "1 dog"]
    assert base64.b64decode(training.grids[0].pixels[0]) == b"\xff\0\0" * 32 + b"\0\0\0" * 32


def test_a_hand_written_loss_has_its_target_and_values_that_are_not_finite_are_counted():
    preview = previewed(
        "y = torch.full((640, 3), 5.0); y[0, 0] = torch.nan; ((model(inputs) - y) ** 2).mean().backward()"
    )
    assert figures(preview.training[0])["in sub with the output"] == "1 of 1,920 values are not finite; all are 5"


EVALUATE = "(model(inputs[:7]).argmax(1) == labels[:7]).sum()"


@pytest.mark.parametrize(
    "step",
    [
        "with torch.no_grad(): soft = teacher(x + 1)\n    ((model(x) - soft) ** 2).mean().backward()",
        "train_on(x, y)",
        "out = model(x)\n    with torch.no_grad(): loss_fn(model(x), y)\n    loss_fn(out, y).backward()",
        "with torch.no_grad(): h = teacher[0](x)\n    loss_fn(model[2](h), y).backward()",
        "loss_fn(torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False), y).backward()",
        "loss_fn(model.forward(x), y).backward()",
    ],
    ids=["teacher", "plain", "metric", "frozen encoder", "checkpoint", "forward"],
)
@pytest.mark.parametrize("evaluation", [f"with torch.no_grad(): {EVALUATE}", EVALUATE], ids=["no_grad", "careless"])
def test_only_a_call_that_no_backward_pass_follows_is_an_evaluation(step, evaluation):
    start = "import torch.utils.checkpoint\nteacher = copy.deepcopy(model).eval()\nmodel(torch.zeros(1, 8))\n"
    preview = previewed(f"{start}for x, y in batches[:6]:\n    {step}\n{evaluation}", batches=2)
    assert [each.tensors[0].shape for each in preview.training] == [[16, 8], [16, 8]]
    assert [[each.shape for each in batch.tensors] for batch in preview.evaluation] == [[[7, 8], [7]]]


def test_generation_shows_its_prompt_and_no_target():
    code = "loss_fn(net(ids).transpose(1, 2), ids).backward()\nids = ids[:1]\nwith torch.no_grad():\n"
    code += "    for _ in range(12): ids = torch.cat([ids, net.eval()(ids)[:, -1:].argmax(-1) * labels[:1]], 1) % 40"
    (batch,) = previewed(RECURRENT + code, batches=2, FIRST=True, CLASSES=40).evaluation
    assert [each.shape for each in batch.tensors] == [[1, 6]]


def test_tokens_that_the_model_sampled_earlier_are_targets():
    code = "with torch.no_grad(): ids = torch.cat([ids, net(ids)[:, -1:].argmax(-1)], 1)\n"
    code += "net(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None]).sum().backward()"
    preview = previewed(RECURRENT + code, FIRST=True, CLASSES=40)
    assert pairs(preview.training[0].texts[0].samples[0]).startswith("0>7 7>14") and not preview.evaluation


def test_an_endless_epoch_is_cut_to_reach_the_evaluation(monkeypatch):
    monkeypatch.setattr(preview_run, "UNCUT_SECONDS", 0)
    code = """
        import itertools
        for x, y in torch.utils.data.DataLoader(batches, None, sampler=itertools.repeat(0)):
            train_on(x, y)
    """
    preview = previewed(f"{code}    with torch.no_grad(): {EVALUATE}", batches=2)
    assert preview.is_cut and preview.evaluation[0].step == 2


def test_the_training_is_the_same_and_every_patch_is_undone():
    before, seen = (torch.nn.Module._call_impl, vars(torch.autograd.Function)["apply"]), []
    previewed(f"{LOOP}seen.append(model[0].weight)", batches=8, seen=seen)
    assert torch.equal(seen[0], execute(LOOP)["model"][0].weight)
    assert before == (torch.nn.Module._call_impl, vars(torch.autograd.Function)["apply"])
    assert not torch._C._len_torch_dispatch_stack()
