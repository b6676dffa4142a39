"""Tensors that outlive their step are reported with their variable and line, unless they are meant to stay."""

import gc
import weakref

import pytest
from programs import alarms, assert_found, assert_silent, execute, status, watched

import gradsleuth
from gradsleuth.capture.memory import cycles, history

UPDATE = """
import collections, functools
def update(loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()
"""


def loop(setup, store, data="batches"):
    body = "    out = model(x)\n    loss = loss_fn(out, y)\n    update(loss)\n"
    return f"{UPDATE}{setup}\nfor step, (x, y) in enumerate({data}):\n{body}    {store}\n"


KEPT = {
    "total": ("total = 0", "total += {}  # here"),
    "log": ("log = collections.defaultdict(list)", "log['step'].append(step)\n    log['loss'].append({})  # here"),
    "table": ("table = torch.zeros(40)", "table[step] = {}  # here"),
    "note.seen": (
        "def make():\n    seen = []\n    def note(value):\n        seen.append(value)  # here\n    return note\n"
        "note = make()",
        "note({})",
    ),
    "meter.sum": (
        "class Meter:\n    __slots__ = ('sum',)\n    def __init__(self):\n        self.sum = 0\n"
        "    def add(self, value):\n        self.sum += value  # here\nother, meter = Meter(), Meter()",
        "other.add(1)\n    meter.add({})",
    ),
    "model.average": ("model.register_buffer('average', torch.zeros(()))", "model.average.lerp_({}, 0.1)  # here"),
}


@pytest.mark.parametrize("holder", KEPT)
def test_kept_graphs_are_found_with_their_holder(holder):
    setup, store = KEPT[holder]
    finding = assert_found(loop(setup, store.format("loss")), "memory/graphs-kept")
    assert finding.subjects == (holder,)
    assert finding.evidence["steps"] >= 30 and finding.evidence["activation_bytes"] == 0
    if holder == "meter.sum":
        assert finding.related[0].source.strip() == "meter.add(loss)"


def test_an_unvisited_branch_keeps_its_activations():
    store = "spread = 0.9 * spread + model[0](inputs).square().mean()  # here"
    finding = assert_found(loop("spread = 0", store), "memory/graphs-kept")
    assert finding.evidence["activation_bytes"] == pytest.approx(finding.evidence["steps"] * 640 * 16 * 4, rel=0.01)


def test_a_local_of_a_function_is_found_and_not_kept_alive():
    code = """
    import weakref
    def train():
        history = []
        for x, y in batches:
            scratch = torch.ones(3)
            link = weakref.ref(scratch)
            loss = loss_fn(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append(loss)  # here
            del scratch
            assert link() is None
    train()
    """
    finding = assert_found(code, "memory/graphs-kept")
    assert finding.evidence["holder"] == "history[0]"
    assert finding.related[0].source.strip() == "loss = loss_fn(model(x), y)"


def test_losses_that_no_variable_leads_to_are_found_without_a_holder():
    code = """
def losses():
    total = 0
    for x, y in batches:
        loss = loss_fn(model(x), y)  # here
        total = total + {}
        yield loss
for loss in losses():
    update(loss)
"""
    assert "no variable" in assert_found(UPDATE + code.format("loss"), "memory/graphs-kept").details[0]
    assert_silent(UPDATE + code.format("loss.item()"))


def test_a_function_that_holds_its_locals_sees_no_change():
    code = "def train(rate=1):\n    given = locals()\n    for x, y in batches:\n        train_on(x, y)\n"
    assert_silent(code + "    assert given == {'rate': 1}\ntrain()")


BOUNDED = {
    "a deque": ("recent = collections.deque(maxlen=100)", "recent.append(loss)"),
    "a window": ("window = []", "window = [*window[-19:], loss]"),
    "a total that is printed and reset": ("total = 0", "total = 0 if step % 20 == 0 else total + loss"),
    "the best so far": ("best = 9", "best = min(best, loss)"),
    "detached predictions": ("predictions = []", "predictions.append(out.detach())"),
    "columns of one NumPy array": (
        "wide = torch.zeros(1024, 512).numpy()\ncolumns = []",
        "columns.append(torch.from_numpy(wide[:, step]))",
    ),
    "whole trajectories": ("replay = []", "replay.extend(torch.randn(16, 1024))"),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_what_is_bounded_or_meant_to_grow_is_not_reported(name):
    assert not watched(loop(*BOUNDED[name], data="batches * 2")).findings


def test_graphs_that_wait_for_their_backward_pass_are_not_reported():
    episodes = """
model.eval()
for episode in range(14):
    chances = [model(x[:1]).log_softmax(1)[0, y[0]] for x, y in batches[:12]]
    update(-sum(chances) / 12)
"""
    truncated = """
state = torch.zeros(16, 16)
for step, (x, y) in enumerate(batches * 2):
    state = torch.tanh(model[0](x) + state)
    loss_fn(model[2](state), y).backward(retain_graph=True)
    if step % 20 == 19:
        optimizer.step()
        optimizer.zero_grad()
        state = state.detach()
"""
    assert not watched(UPDATE + episodes).findings
    assert not watched(truncated).findings


def test_a_state_of_two_tensors_is_one_finding():
    code = """
    rnn, hidden = nn.LSTM(8, 3), None
    for x, y in batches[:20]:
        out, hidden = rnn(x[:2], hidden)  # here
        optimizer.zero_grad()
        (loss_fn(out, y[:2]) + loss_fn(model(x), y)).backward(retain_graph=True)
        optimizer.step()
        for weight in rnn.parameters():
            weight.data -= 0.1 * weight.grad
            weight.grad = None
    """
    finding = assert_found(code, "memory/state-not-detached")
    assert finding.message.startswith("hidden carries")
    assert "retain_graph=True" in finding.related[0].source


def test_a_feature_bank_is_a_note_and_a_cache_that_never_hits_a_warning():
    (note,) = watched(loop("bank = []", "bank.append(x.repeat(2048, 1))") + "torch.cat(bank)").findings
    assert (note.rule, note.severity, note.evidence["bytes_a_step"]) == ("memory/growth", "note", 1 << 20)
    cache = "@functools.cache  # here\ndef widen(x):\n    return x.repeat(2048, 1)"
    assert "keys are tensors" in assert_found(loop(cache, "widen(x + 0)", "batches * 2"), "memory/growth").details[-1]


def test_the_state_of_a_growing_model_is_no_leak():
    grow = "extra.append(nn.Parameter(torch.ones(1 << 17)))\n    extra[-1].sum().backward()\n"
    grow += "    other.add_param_group({'params': extra[-1]})\n    other.step()\n    other.zero_grad()"
    setup = "extra, other = nn.ParameterList(), torch.optim.Adam([nn.Parameter(torch.ones(1))])"
    assert not [each for each in alarms(watched(loop(setup, grow))) if each.rule.startswith("memory/")]


def test_a_slice_of_a_numpy_array_pins_its_tensor():
    store = "firsts.append(x.repeat(1024, 1).numpy()[0]{})  # here"
    assert_found(loop("firsts = []", store.format("")), "memory/view-pins-storage")
    assert_silent(loop("firsts = []", store.format(".copy()")))


def test_a_sampling_loop_that_reuses_its_output_piles_up_graphs():
    code = """
    denoiser = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 8)).eval()
    sample = inputs[:32]
    for _ in range(8):
        sample = sample - 0.1 * denoiser(sample)  # here
    """
    assert assert_found(code, "memory/evaluation-builds-graphs").evidence["graphs_alive"] >= 4


def test_views_are_found_in_a_loop_that_trains_nothing():
    code = """
    @torch.no_grad()
    def embed():
        firsts = []
        for x, _ in batches:
            firsts.append(model[0](x.repeat(512, 1))[0].numpy())  # here
        return len(firsts)
    embed()
    """
    (finding,) = watched(code).findings
    assert (finding.rule, finding.severity) == ("memory/view-pins-storage", "warning")
    assert finding.location.source.endswith("# here")


def test_an_evaluation_explains_the_graphs_that_it_leaves():
    code = """
    scores = []
    for epoch in range(8):
        model.train()
        for x, y in batches[:4]:
            train_on(x, y)
        model.eval()
        score = model(inputs.repeat(8, 1)).mean()  # here
        scores.append({})
    """
    finding = assert_found(code.format("score"), "memory/evaluation-builds-graphs")
    assert finding.related[0].source.strip() == "scores.append(score)"
    assert [each.severity for each in assert_silent(code.format("score.item()")).findings] == ["note"]


WIDE = """
wide, features, scores = nn.Linear(1024, 3), torch.randn(640, 1024), []
optimizer = torch.optim.SGD(wide.parameters(), lr=0.1)
for epoch in range(8):
    wide.train()
    optimizer.zero_grad()
    loss_fn(wide(features), labels).backward()
    optimizer.step()
    wide.eval()
    scores.append(wide({}).mean(){})  # here
"""


def test_an_input_is_part_of_a_graphs_size_only_if_the_graph_keeps_it_alive():
    assert not watched(WIDE.format("features", ".item()")).findings
    assert all(each.evidence.get("bytes_a_call", 0) < 100_000 for each in watched(WIDE.format("features", "")).findings)
    finding = assert_found(WIDE.format("torch.randn(640, 1024)", ""), "memory/evaluation-builds-graphs")
    assert finding.evidence["bytes_a_call"] == pytest.approx(640 * 1024 * 4, rel=0.01)


def test_a_small_evaluation_does_not_hide_a_large_one_on_the_same_line():
    code = """
    def score(parts):
        return [model(inputs.repeat(8, 1)) for _ in range(parts)]  # here
    for x, y in batches[:12]:
        train_on(x, y)
    model.eval()
    score(8)
    score(1)
    """
    assert assert_found(code, "memory/evaluation-builds-graphs").evidence["graphs_alive"] == 8


def test_hooks_explain_what_they_collect_and_one_hook_for_each_unit_is_fine():
    store = "model[1].register_forward_hook(lambda layer, given, output: seen.append(output))  # here"
    assert assert_found(loop("seen = []", store), "memory/hooks-pile-up").explains
    units = "for unit in range(16):\n    model[0].weight.register_hook(lambda gradient: None)"
    assert not watched(loop(units, "pass")).findings


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_cycles_through_ctx_and_through_objects_are_found():
    function = """
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = 2 * x
        ctx.kept = {}  # here
        return y
    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient
for x, y in batches[:20]:
    update(loss_fn(model[2](Double.apply(model[0](x.repeat(128, 1)))[:16]), y))
"""
    assert_found(UPDATE + function.format("y"), "memory/reference-cycle")
    assert_silent(UPDATE + function.format("x"))
    cycle = "class Batch:\n    def __init__(self, x):\n        self.wide = x.repeat(2048, 1)  # here\n"
    cycle += "        self.me = self"
    finding = assert_found(loop(cycle, "Batch(x)", data="batches[:20]"), "memory/reference-cycle")
    assert "through Batch" in finding.message


def test_a_healthy_run_never_scans_the_garbage_collector(monkeypatch):
    monkeypatch.setattr(cycles, "_scan", lambda *args: 1 / 0)
    assert not alarms(
        watched(loop("bank = []", "bank.append(x.repeat(512, 1))", "batches * 4") + "print(len(bank[0]))")
    )


def test_a_heap_scan_runs_none_of_the_programs_code():
    setup = """
from torch.utils.checkpoint import checkpoint
calls = []
class Touchy(list):
    def __iter__(self): calls.append("iter")
    def __len__(self): calls.append("len")
    def __getattribute__(self, name): calls.append(name)
class Lazy(type(collections)):
    def __getattribute__(self, name): calls.append(name)
lazy = Lazy("heavy")
def block(x):
    calls.append("block")
    return model[0](x).exp()
touchy, waiting = Touchy([torch.ones(2)] * 200), checkpoint(block, inputs, use_reentrant=False)
"""
    assert_silent(loop(setup, "pass") + "assert calls == ['block'], calls")


@pytest.mark.usefixtures("no_collector")
def test_no_graph_is_kept_alive_by_a_heap_scan():
    with gradsleuth.watch(quiet=True):
        scope = execute(loop("losses = []", "losses.append(loss * out.exp().sum())"))
        links = [weakref.ref(each) for each in scope["losses"]]
        scope["losses"].clear()
        assert not any(link() is not None for link in links)


def test_a_chain_older_than_the_graph_history_is_still_a_leak(monkeypatch):
    monkeypatch.setattr(history, "MAX_STEPS", 16)
    assert_found(loop("total = 0", "total += loss  # here", data="batches * 4"), "memory/graphs-kept")


META_GRADIENTS = {
    "of the weights": """
rate = torch.tensor(0.1, requires_grad=True)
fast = torch.zeros(8, 3, requires_grad=True)
for x, y in batches:
    train_on(x, y)
    (slope,) = torch.autograd.grad(loss_fn(x @ fast, y), fast, create_graph=True)
    fast = fast - rate * slope
torch.autograd.grad(loss_fn(inputs @ fast, labels), rate)
""",
    "of a list of losses": """
scale, losses = torch.ones(8, requires_grad=True), []
outer = torch.optim.SGD([scale], lr=0.1)
for step, (x, y) in enumerate(batches * 2):
    train_on(x, y)
    losses.append((model(x).detach() - (x * scale)[:, :3]).square().mean())
    if step % 40 == 39:
        outer.zero_grad()
        sum(losses).backward()
        outer.step()
        losses = []
""",
}


def of_memory(code):
    return [(each.rule, each.severity) for each in watched(code).findings if each.rule.startswith("memory/")]


@pytest.mark.parametrize("name", META_GRADIENTS)
def test_graphs_that_a_meta_gradient_goes_through_were_not_leaked(name):
    assert not of_memory(META_GRADIENTS[name])


def test_a_meta_gradient_excuses_only_its_own_graphs():
    logged = "    loss = loss_fn(model(x), y)\n    update(loss)\n    log.append(loss)  # here\n"
    code = UPDATE + "log = []" + META_GRADIENTS["of the weights"].replace("    train_on(x, y)\n", logged)
    assert assert_found(code, "memory/graphs-kept").subjects == ("log",)


@pytest.mark.parametrize(
    ("read", "severity"),
    [("", "note"), ("seen[-1]\nglobals()['seen'][0]", "note"), ("seen[-1].sum(), len(seen)", "warning")],
)
def test_growth_is_a_warning_only_if_the_program_shows_that_it_wants_the_latest_item(read, severity):
    assert of_memory(loop("seen = []", "seen.append(x.repeat(4096, 1))") + read) == [("memory/growth", severity)]


ROUNDS = """
weight = model[0].weight
for round in range(13):
    mask = weight.abs() > weight.abs().quantile(0.1 + 0.03 * round)
    {}
    for x, y in batches[round : round + {}]:
        train_on(x, y)
"""


@pytest.mark.parametrize(
    ("hook", "steps", "severity"),
    [
        ("weight.register_hook(lambda gradient, mask=mask: gradient * mask)", 3, "note"),
        ("weight.register_hook(mask.float().mul)", 3, "note"),
        ("model[0].register_forward_hook(lambda layer, given, output: output * mask[:, 0])", 3, "note"),
        ("weight.register_hook(lambda gradient: gradient * mask)", 1, "warning"),
        ("weight.register_hook(lambda gradient: gradient * 0.9)", 3, "warning"),
        ("model[0].register_forward_hook(lambda layer, given, output: None)", 3, "warning"),
    ],
)
def test_masks_that_are_added_in_rounds_are_a_note(hook, steps, severity):
    assert of_memory(ROUNDS.format(hook, steps)) == [("memory/hooks-pile-up", severity)]


def test_graphs_that_pile_up_in_train_mode_are_a_warning_under_any_name():
    code = "for x, y in batches:\n    train_on(x, y)\nkept = [model(x.repeat(64, 1)) for x, y in batches]  # here"
    assert_found(code, "memory/evaluation-builds-graphs")


LOADED = "for x, y in torch.utils.data.DataLoader(batches * 5, batch_size=None):\n    train_on(x, y)"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (LOADED, {"memory/": "passed", "device/starving-loader": "passed", "distributed/": "not_applicable"}),
        (loop("", "pass"), {"memory/": "passed", "device/": "not_applicable"}),
        (
            LOADED.replace("batches * 5", "batches[:6]"),
            {"memory/growth": "not_checked", "memory/graphs-kept": "not_checked", "device/starving": "not_checked"},
        ),
    ],
    ids=["a dataloader", "plain tensors", "a short run"],
)
def test_status(code, expected):
    run = watched(code)
    for prefix, wanted in expected.items():
        statuses = [status(run, each.rule) for each in run.coverage if each.rule.startswith(prefix)]
        assert {each[0] for each in statuses} == {wanted}, statuses
