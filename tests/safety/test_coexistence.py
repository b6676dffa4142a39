"""Other tools in the same program see what they would see without gradsleuth, and they cause no false alarm."""

import bdb
import cProfile
import io
import pdb
import signal
import types
import warnings

import pytest
import torch
from programs import LOOP, alarms, execute
from torch.utils._python_dispatch import TorchDispatchMode

import gradsleuth
from gradsleuth.capture.core import values

SHORT = "batches = batches[:5]\n"


def compiling(backend):
    return f"""
import torch._dynamo
torch._dynamo.reset()
counters = torch._dynamo.utils.counters
counters.clear()
def forward(x, y):
    hidden = model[1](model[0](x))
    torch._dynamo.graph_break()
    return loss_fn(model[2](hidden), y)
fast = torch.compile(forward, backend={backend!r})
for x, y in batches * 8:
    optimizer.zero_grad()
    fast(x, y).backward()
    optimizer.step()
seen = dict(counters["frames"]), sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]
assert seen[2] == 2
"""


# Each program stores what its tool saw in the variable `seen`.
PROGRAMS = {
    "a dispatch mode": """
from torch.utils._python_dispatch import TorchDispatchMode
seen = []
class Log(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        seen.append(str(operator))
        return operator(*args, **kwargs or {})
with Log():
    for x, y in batches:
        train_on(x, y)
""",
    "a function mode": """
seen = []
class Log(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        seen.append(torch.overrides.resolve_name(function))
        return function(*args, **kwargs or {})
with Log():
    for x, y in batches:
        train_on(x, y)
""",
    "saved-tensor hooks": """
seen = []
hooks = lambda t: seen.append("pack") or t.detach(), lambda t: seen.append("unpack") or t
with torch.autograd.graph.saved_tensors_hooks(*hooks):
    for x, y in batches:
        train_on(x, y)
""",
    "torch.profiler": """
with torch.profiler.profile() as profile:
    for x, y in batches:
        train_on(x, y)
seen = {each.key: each.count for each in profile.key_averages() if each.key.endswith(("mm", "tanh"))}
assert seen
""",
    "torch.profiler on a schedule": """
with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)) as profile:
    for x, y in batches:
        train_on(x, y)
        profile.step()
seen = {each.key: each.count for each in profile.key_averages() if each.key.endswith(("mm", "tanh"))}
assert seen
""",
    "torch.profiler from the second step": """
train_on(*batches[0])
with torch.profiler.profile() as profile:
    train_on(*batches[1])
seen = {each.key: each.count for each in profile.key_averages() if each.key.endswith(("mm", "tanh"))}
assert seen
""",
    "cProfile": """
import cProfile, pstats
with cProfile.Profile() as profile:
    for x, y in batches:
        train_on(x, y)
rows = [row for row in pstats.Stats(profile).stats.items() if "/gradsleuth/analysis/" not in row[0][0]]
seen = sorted((name, row[1]) for (_, _, name), row in rows if name in ("train_on", "forward"))
""",
    "a tracer": """
import sys
seen, previous = [], sys.gettrace()
def trace(frame, event, _):
    if frame.f_code.co_filename == train_on.__code__.co_filename:
        seen.append((event, frame.f_lineno))
        return trace
model[1].forward = lambda h: h.tanh()
sys.settrace(trace)
for x, y in batches:
    train_on(x, y)
seen.append(sys.gettrace() is trace)
sys.settrace(previous)
""",
    "anomaly detection": """
with torch.autograd.detect_anomaly():
    seen = [train_on(x, y) for x, y in batches]
""",
    "a subclass with a function handler": """
seen = []
class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        seen.append(torch.overrides.resolve_name(function))
        return super().__torch_function__(function, types, args, kwargs)
for x, y in batches:
    train_on(x.as_subclass(Logged), y)
""",
    "a subclass with a dispatch handler": """
from torch.testing._internal.logging_tensor import LoggingTensor, capture_logs
with capture_logs() as seen:
    for x, y in batches:
        train_on(LoggingTensor(x), y)
        optimizer.zero_grad()
seen = list(seen)
""",
    "torch.func": """
seen = []
def loss_of(weights, x, y):
    return loss_fn(torch.func.functional_call(model, weights, (x[None],)), y[None])
for x, y in batches:
    weights = {name: p.detach() for name, p in model.named_parameters()}
    gradients = torch.func.vmap(torch.func.grad(loss_of), in_dims=(None, 0, 0))(weights, x, y)
    for name, p in model.named_parameters():
        p.grad = gradients[name].mean(0)
    optimizer.step()
    train_on(x, y)
    seen += torch.func.jacfwd(model)(x[0]).tolist(), torch.func.functionalize(model)(x).tolist()
""",
    "jit": """
seen = []
for x, y in batches[:2]:
    train_on(x, y)
    for made in (torch.jit.script(model), torch.jit.trace(model, x)):
        seen += [node.kind() for node in made.inlined_graph.nodes()]
model = torch.jit.script(model)
for x, y in batches:
    train_on(x, y)
""",
    "export and fx": """
from torch.fx.experimental.proxy_tensor import make_fx
train_on(*batches[0])
seen = [torch.export.export(model, (inputs,), strict=strict).graph_module.code for strict in (False, True)]
seen += torch.fx.symbolic_trace(model).code, make_fx(lambda x: model(x))(inputs).code
for x, y in batches:
    train_on(x, y)
""",
    "whole-model pickles": """
import io
seen = []
for x, y in batches:
    train_on(x, y)
    model.eval()
    with torch.no_grad():
        saved = io.BytesIO()
        torch.save((model, optimizer), saved)
    seen.append(saved.getvalue())
    model.train()
model, optimizer = torch.load(io.BytesIO(seen[-1]), weights_only=False)
for x, y in batches:
    train_on(x, y)
""",
    "a thread that serves a copy": """
from concurrent.futures import ThreadPoolExecutor
train_on(*batches[0])
served = copy.deepcopy(model).eval()
def serve():
    with torch.no_grad():
        return [served(x).sum().item() for x, _ in batches * 4]
with ThreadPoolExecutor(2) as pool:
    jobs = []
    for x, y in batches:
        jobs.append(pool.submit(serve))
        train_on(x, y)
seen = [job.result() for job in jobs]
""",
    "threads that each train": """
from concurrent.futures import ThreadPoolExecutor
train_on(*batches[0])
def train(own):
    stepper = torch.optim.Adam(own.parameters())
    for x, y in batches * 2:
        stepper.zero_grad()
        loss_fn(own(x), y).backward()
        stepper.step()
    return own[0].weight.tolist()
with ThreadPoolExecutor(3) as pool:
    seen = list(pool.map(train, [copy.deepcopy(model) for _ in range(3)]))
""",
    "a forked child": """
import multiprocessing
train_on(*batches[0])
ours, theirs = multiprocessing.Pipe()
def work():
    modes = torch._C._len_torch_dispatch_stack()
    for x, y in batches:
        train_on(x, y)
    theirs.send((modes, model[0].weight.tolist()))
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
theirs.close()
seen = ours.recv()
child.join()
""",
    "spawned loader workers": """
data = torch.utils.data.TensorDataset(inputs[:80], labels[:80])
for x, y in torch.utils.data.DataLoader(data, 16, shuffle=True, num_workers=1, multiprocessing_context="spawn"):
    train_on(x, y)
seen = y.tolist()
""",
    "torch.compile": compiling("aot_eager"),
    "Inductor": compiling("inductor"),
}


def outcome(code):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scope = execute(SHORT + code)
    tensors = [*scope["model"].state_dict().values(), torch.get_rng_state()]
    return scope["seen"], [tensor.numpy().tobytes() for tensor in tensors]


def profiler_loses_callers():
    """Return whether cProfile loses the caller of a bound builtin, as it does in some Pythons from 3.12 on."""

    def caller():
        types.MethodType(len, [])()

    with cProfile.Profile() as profile:
        caller()
    return all(entry.code is not caller.__code__ for entry in profile.getstats())


def modes_add_detaches():
    """Return whether PyTorch dispatches a second `detach` while any mode is on, as torch 2.9 does."""
    seen = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    tensor = torch.ones(1)
    with Counting():
        tensor.detach()
    return len(seen) > 1


BLURRED = {"cProfile": profiler_loses_callers, "a subclass with a dispatch handler": modes_add_detaches}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_tool_sees_the_same(name):
    for _ in range(1 + (name == "jit")):  # TorchScript's results differ while it profiles its first calls.
        seen, weights = outcome(PROGRAMS[name])
    with gradsleuth.watch(quiet=True) as run:
        watched = outcome(PROGRAMS[name])
    assert not run.internal_errors, run.internal_errors[0].traceback
    assert not alarms(run), str(run)
    assert watched[0] == seen or (name in BLURRED and BLURRED[name]())
    assert watched[1] == weights


def debugger(commands):
    shown = io.StringIO()
    return pdb.Pdb(stdin=io.StringIO("\n".join(commands) + "\n"), stdout=shown, nosigint=True, readrc=False), shown


def test_pdb_shows_the_same():
    code = "for number, (x, y) in enumerate(batches[:5]):\n    if number == 1:\n        stop()\n    train_on(x, y)\n"
    commands = ["next", "step", "next", "next", "p model(x).sum()", "next", "p model[0].weight.grad.norm()", "continue"]

    def session():
        tool, shown = debugger(commands)
        weight = execute(code, stop=tool.set_trace)["model"][0].weight
        return [line for line in shown.getvalue().splitlines() if "/project/" not in line], weight.tolist()

    expected = session()
    with gradsleuth.watch(quiet=True) as run:
        assert session() == expected
    assert str(expected[0]).count("tensor(") == 2
    assert not run.internal_errors and not alarms(run)


def test_quitting_pdb_inside_our_code_ends_the_program(monkeypatch):
    def norms(_):
        debugger(["quit"])[0].set_trace()
        return []

    monkeypatch.setattr(values, "read_norms", norms)
    with pytest.raises((bdb.BdbQuit, SystemExit)), gradsleuth.watch(quiet=True) as run:
        try:
            execute(LOOP)
        finally:
            monkeypatch.undo()
    assert not run.internal_errors


def test_an_error_from_a_callable_object_that_handles_a_signal_reaches_the_program(monkeypatch):
    class Preempted:
        def __call__(self, *_):
            monkeypatch.undo()
            raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, Preempted())
    monkeypatch.setattr(values, "read_norms", lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError), gradsleuth.watch(quiet=True):
            execute(LOOP)
    finally:
        signal.signal(signal.SIGUSR1, previous)
