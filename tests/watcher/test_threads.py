"""A loop is followed from thread to thread, and threads that train at once are watched in turn."""

import pytest
from programs import alarms, execute, watched

import gradsleuth
from gradsleuth.capture.core import patches, threads

PARTS = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
def build(*extra):
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3), *extra)
    solver = torch.optim.Adam(net.parameters(), lr=0.01)
    return net, solver, torch.optim.lr_scheduler.StepLR(solver, 5, 0.9)
def step(net, solver, number, *, applies=True):
    x, y = batches[number % 40]
    solver.zero_grad()
    loss_fn(net(x), y).backward()
    if applies:
        solver.step()
def train(parts, steps=80, applies=True, between=lambda: None):
    for number in range(steps):
        step(*parts[:2], number, applies=applies)
        if number % 40 == 39 and applies:
            parts[2].step()
        between()
def at_once(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
"""
IN_TURN = {
    "after a warm-up": "parts = build(*extra); train(parts, 1, applies); at_once(lambda: train(parts, 80, applies))",
    "each step on another thread": """
parts, pools = build(*extra), [ThreadPoolExecutor(1) for _ in range(2)]
for number in range(80):
    pools[number // 8 % 2].submit(step, *parts[:2], number, applies=applies).result()
    if number % 40 == 39 and applies:
        parts[2].step()
""",
    "while the first thread is busy": """
parts = build(*extra)
train(parts, 1, applies)
worker = threading.Thread(target=train, args=(parts, 80, applies))
worker.start()
while worker.is_alive():
    time.sleep(0.01)
""",
}
FAULTS = {
    None: "extra, applies = [], True\n",
    "loop/missing-step": "extra, applies = [], False\n",
    "loss/squashed-twice": "extra, applies = [nn.Softmax(1)], True\n",
}


def rules(run):
    return [finding.rule for finding in alarms(run)]


@pytest.fixture
def never_held(monkeypatch):
    monkeypatch.setattr(threads, "HOLD_SECONDS", 0)


@pytest.mark.parametrize("rule", FAULTS)
@pytest.mark.parametrize("how", IN_TURN)
def test_a_loop_that_moves_between_threads_is_followed(how, rule):
    run = watched(PARTS + FAULTS[rule] + IN_TURN[how])
    assert rules(run) == [rule] * bool(rule), str(run)
    assert "several threads" not in str(run)


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize("rule", FAULTS)
def test_either_of_two_short_jobs_is_checked(rule, faulty, monkeypatch):
    monkeypatch.setattr(threads, "HOLD_SECONDS", 600)
    monkeypatch.setattr(threads, "STILL_SECONDS", 600)
    jobs = ["lambda: train(build())"] * 2
    jobs[faulty] = "lambda: train(build(*extra), 80, applies)"
    run = watched(PARTS + FAULTS[rule] + f"at_once({', '.join(jobs)})")
    assert rules(run) == [rule] * bool(rule), str(run)


LOCKSTEP = """
turn = threading.Barrier(2)
class Meet(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    @staticmethod
    def backward(ctx, gradient):
        turn.wait()
        return gradient
def meeting(parts):
    parts[0][0].register_forward_hook(lambda layer, inputs, output: Meet.apply(output))
    return parts
"""


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize("rule", [None, "loss/squashed-twice"])
def test_long_jobs_are_watched_in_turn(rule, faulty, never_held):
    """The threads meet inside every backward pass, so each is in a call whenever the other begins one."""
    jobs = ["lambda: train(meeting(build()), 240)"] * 2
    jobs[faulty] = "lambda: train(meeting(build(*extra)), 240)"
    code = PARTS + LOCKSTEP + FAULTS[rule] + f"at_once({', '.join(jobs)})"
    run = watched(code, ignore=["gradient/custom-backward", "kernel"])
    assert rules(run) == [rule] * bool(rule), str(run)
    assert "each was watched for only a part" in str(run)
    assert not patches.bypassing


def test_threads_that_share_a_model_are_not_judged(never_held):
    code = """
net = meeting(build())[0]
def job():
    for x, y in batches:
        loss_fn(net(x), y).backward()
at_once(job, job)
"""
    run = watched(PARTS + LOCKSTEP + code, ignore=["gradient/custom-backward", "kernel"])
    assert not run.findings and run.verdict != "clean"
    assert "several threads train the same parameters at once" in str(run)


@pytest.mark.parametrize("held", [0, 0.02])
def test_threads_that_run_freely_keep_their_results_and_draw_no_warning(held, monkeypatch):
    monkeypatch.setattr(threads, "HOLD_SECONDS", held)
    code = PARTS + "jobs = [build() for _ in range(3)]\nat_once(*[lambda p=p: train(p, 240) for p in jobs])"
    with gradsleuth.watch(quiet=True) as run:
        jobs = execute(code)["jobs"]
    assert not alarms(run) and not run.internal_errors, str(run)
    for (net, *_), (plain, *_) in zip(jobs, execute(code)["jobs"], strict=True):
        assert all(a.equal(b) for a, b in zip(net.parameters(), plain.parameters(), strict=True))
