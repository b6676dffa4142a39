"""Nothing that we run on an accelerator can assert there, or needs what MPS lacks. One child runs most programs."""

import json

import pytest
import torch
from experimenting import checked
from forked import in_children
from programs import ROOT, alarms, command_line, environment, need_simulator, outcome, script, status
from torch.nn import functional

from gradsleuth.capture.core import isolation
from gradsleuth.probes import asserts

# Each row has a marker for each of its pictures, so another row's ids ask for more pictures than there are.
PICTURES = """
torch.manual_seed({seed})
class Describer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.eye, self.head = nn.Embedding(12, 8), nn.Linear(4, 8), nn.Linear(8, 12)
    def forward(self, ids, pictures):
        states, is_marker = self.words(ids), (ids == 0)[..., None]
        return self.head({merged}.cumsum(1).tanh())
model = Describer().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range({steps}):
    ids = torch.randint(1, 12, (6, 10)) * (torch.arange(10) >= torch.randint(1, 7, (6, 1)))
    pictures, ids = torch.randn(int((ids == 0).sum()), 4).to(device), ids.to(device)
    optimizer.zero_grad()
    loss_fn(model(ids, pictures)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    optimizer.step()
"""
SCATTERED = "states.masked_scatter(is_marker.expand_as(states), self.eye(pictures))"
LOOKED_UP = "torch.where(is_marker, self.eye(pictures)[is_marker.flatten().cumsum(0).view_as(ids) - 1], states)"
CORRECT = {f"scattered with seed {seed}": PICTURES.format(seed=seed, merged=SCATTERED, steps=3) for seed in range(8)}
CORRECT |= {f"looked up with seed {seed}": PICTURES.format(seed=seed, merged=LOOKED_UP, steps=3) for seed in range(3)}
NO_STEP = """
model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 3)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in batches:
    optimizer.zero_grad()
    loss_fn(model(x.to(device)), y.to(device)).backward()
"""
# The compiled graph is wrong, so the audit runs it again with jitter, which makes the probabilities exceed 1.
JITTERED = """
layer, certain = nn.Linear(8, 1).to(device), torch.ones(16, 1, device=device)
def doubling(graph, examples):
    return lambda *given: [2 * each for each in graph(*given)]
@torch.compile(backend=doubling)
def loss_of(x, known):
    return layer(x).square().mean() + nn.functional.binary_cross_entropy(known, known / 2)
for x, y in batches[:3]:
    loss_of(x.to(device), certain).backward()
"""
# This kernel needs the layout that the program gives it, and reads out of bounds in any other.
EXTENSION = """
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x[torch.arange(len(x), device=x.device) + 99 * x.is_contiguous()]
    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient
model.to(device)
for x, y in batches[:4]:
    optimizer.zero_grad()
    loss_fn(Double.apply(model(x.to(device)).T).T, y.to(device)).backward()
    optimizer.step()
"""
EXPERIMENTS = ["numerics/not-repeatable", "model/ignores-input", "model/cannot-overfit"]
# An experiment that changes one of the two inputs makes an index that is out of range.
TESTED = """
offsets = torch.zeros(1, 3, device=device)
model.to(device)
for x, y, twice in [(x.to(device), y.to(device), 2 * x.to(device)) for x, y in batches[:14]]:
    optimizer.zero_grad()
    loss_fn(model(x) + offsets[(2 * x != twice).sum(1)], y).backward()
    optimizer.step()
"""


def _calls(device):
    """Return calls that are right for `bad` = 0, and that assert on CUDA for `bad` = 1."""
    table, ones = torch.rand(3, 3, device=device), torch.ones(3, device=device)
    places = torch.arange(3, device=device)
    return {
        "embedding": lambda bad: functional.embedding(places - bad, table),
        "embedding_bag": lambda bad: functional.embedding_bag(places[None] + bad, table),
        "gather": lambda bad: table.gather(-1, places[None] + bad),
        "scatter_add": lambda bad: ones.scatter_add(0, places + bad, ones),
        "index": lambda bad: table[:, places - 3 - bad],
        "index after a mask": lambda bad: table.expand(5, 3, 3).permute(1, 2, 0)[table > -1, places[2:] + 2 + bad],
        "index_put": lambda bad: ones.index_put((places + bad,), ones),
        "cross_entropy": lambda bad: functional.cross_entropy(table, (places + bad).masked_fill(places == 0, -100)),
        "binary_cross_entropy": lambda bad: functional.binary_cross_entropy(ones / 2 + bad, ones),
        "masked_scatter": lambda bad: ones.masked_scatter(places < 2 + bad, ones[:2]),
        "multinomial": lambda bad: (ones - 2 * bad).multinomial(2, replacement=True),
        "bernoulli": lambda bad: (ones + bad).bernoulli(),
    }


def _refused(call, bad):
    try:
        with isolation.observed_by(asserts.require_safe):
            call(bad)
    except (RuntimeError, IndexError):
        return True
    return False


def _perform():
    import simulator

    simulator.strict |= {"cuda", "mps"}
    found, device = {}, simulator.DEVICE
    for name, call in _calls(device).items():
        stream = torch.get_rng_state()
        found[name] = _refused(call, 0), _refused(call, 1), simulator.failure, stream.equal(torch.get_rng_state())
        simulator.reset()
    for name, code in {**CORRECT, "no step": NO_STEP, "jittered": JITTERED, "extension": EXTENSION}.items():
        found[name] = outcome(code, device=device), list(simulator.offences)
        simulator.reset()
    found["tested"] = checked(f"device = 'sim'{TESTED}", select=EXPERIMENTS)
    simulator.reset()
    return found


@pytest.fixture(scope="module")
def results():
    need_simulator()
    return in_children(_perform, [()])[0]


@pytest.mark.parametrize("name", _calls("cpu"))
def test_a_call_is_refused_only_if_it_would_assert(results, name):
    assert results[name] == (False, True, None, True)


@pytest.mark.parametrize("name", CORRECT)
def test_replay_does_not_end_a_correct_program(results, name):
    run, offences = results[name]
    assert (offences, run.error, alarms(run)) == ([], None, [])


def test_the_audit_of_a_compiled_graph_does_not_end_the_program(results):
    run, offences = results["jittered"]
    assert (offences, run.error) == ([], None)
    assert "does not run eagerly" in status(run, "kernel/miscompiled")[1]


def test_the_programs_own_kernel_is_not_run_again_under_run(results):
    run, _ = results["extension"]
    assert (run.error, alarms(run)) == (None, [])
    found, detail = status(run, "kernel/ignores-layout")
    assert found == "not_checked" and "gradsleuth check" in detail


def test_a_large_weight_is_read_with_the_operators_of_mps(results):
    run, offences = results["no step"]
    assert not offences and [each.rule for each in alarms(run)] == ["loop/missing-step"]


def test_an_assert_in_an_experiment_is_no_finding_and_leaves_the_later_ones_without_a_status(results):
    run = results["tested"]
    assert not run.findings and [each.status for each in run.coverage] == ["passed", "not_checked"]
    assert "failed on the device" in status(run, "model/ignores-input")[1]


def check(folder, code, names):
    need_simulator()
    program = script(folder, f"import simulator\ndevice = simulator.DEVICE{code}")
    options = "--allow-unconfined", "--json", "report.json", "--select", ",".join(names)
    result = command_line(folder, "check", *options, program, env=environment(PYTHONPATH=str(ROOT / "tests/support")))
    report = json.loads((folder / "report.json").read_text())
    assert (result.returncode, report["findings"], report["internal_errors"]) == (0, [], []), result.stderr
    return {each["rule"]: each for each in report["coverage"]}, " ".join(result.stderr.split())


@pytest.mark.exhaustive
def test_check_performs_the_later_experiments_in_a_new_copy(tmp_path):
    coverage, _ = check(tmp_path, TESTED, EXPERIMENTS)
    assert [coverage[name]["status"] for name in EXPERIMENTS] == ["passed", "not_checked", "passed"]
    assert "failed on the device" in coverage["model/ignores-input"]["detail"]


@pytest.mark.exhaustive
def test_check_does_not_blame_the_program_for_what_its_kernel_does_on_our_copies(tmp_path):
    _, text = check(tmp_path, EXTENSION, ["kernel/ignores-layout", "data/index-out-of-range"])
    assert "the kernel audit ran its code again on copies" in text
