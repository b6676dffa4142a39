"""A watched program computes, warns, raises and pickles what it would unwatched."""

import gc
import pickle
import pkgutil
import signal
import sys
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import LOOP, execute

import gradsleuth
from gradsleuth.capture.core import values


def with_loss(expression, setup=""):
    body = f"    optimizer.zero_grad()\n    out = model(x)\n    ({expression}).backward()\n    optimizer.step()\n"
    return f"{setup}\nfor x, y in batches[:8]:\n{body}"


PROGRAMS = {
    "dropout and batch norm": "model.insert(1, nn.Dropout())\nmodel.insert(1, nn.BatchNorm1d(16))\n" + LOOP,
    "fused Adam": "optimizer = torch.optim.Adam(model.parameters(), fused=True)\n" + LOOP,
    "foreach AdamW": "optimizer = torch.optim.AdamW(model.parameters(), foreach=True)\n" + LOOP,
    "prod": with_loss("out.prod(1).mean() + out.cumprod(1).mean()"),
    "singular values": with_loss("torch.linalg.svdvals(out).sum() + torch.linalg.eigvalsh(out.T @ out).sum()"),
    "broadcast matmul": with_loss("(out.view(4, 4, 3) @ fixed).square().mean()", "fixed = torch.randn(1, 3, 5)"),
    "complex": with_loss("torch.fft.rfft(out).conj().mul(1j).abs().mean()"),
    "checkpoint": with_loss(
        "checkpoint(model, x, use_reentrant=False).square().mean()", "from torch.utils.checkpoint import checkpoint"
    ),
    "vmap": with_loss("torch.vmap(torch.func.grad(lambda v: model(v).sum()))(x).square().mean()"),
    "compile": with_loss("fast(x).square().mean()", "fast = torch.compile(model, backend='aot_eager', fullgraph=True)"),
    "draws inside the model": "own = torch.Generator().manual_seed(1)\n"
    "model[1].forward = lambda h: torch.rrelu(h, training=True) + torch.poisson(h.abs(), own) + torch.randn_like(h)\n"
    + LOOP,
    "a scripted function that seeds": "def draw(x):\n    torch.manual_seed(3)\n    with torch.no_grad():\n"
    "        return x + torch.randn_like(x)\ndraw = torch.jit.script(draw)\ntrain_on(draw(inputs), labels)",
    "a frozen TorchScript teacher": with_loss(
        "(out - teacher(x + 1)).square().mean()",
        "teacher = torch.jit.freeze(torch.jit.script(copy.deepcopy(model).eval()))",
    ),
    "a loader with workers": "data = torch.utils.data.TensorDataset(inputs, labels)\n"
    "for x, y in torch.utils.data.DataLoader(data, 64, shuffle=True, num_workers=1):\n    train_on(x, y)",
    "a mode of the user's": "from torch.utils.flop_counter import FlopCounterMode\n"
    "for x, y in batches[:4]:\n    with FlopCounterMode(display=False):\n        train_on(x, y)\n",
    "inference mode": "for x, y in batches[:4]:\n    train_on(x, y)\n"
    "    with torch.inference_mode():\n        model(x)\n",
    "cond": with_loss("torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (out,)).sum()"),
    "a traced model": "model = torch.jit.trace(model, inputs)\n" + LOOP,
    "a late subclass": "train_on(*batches[0])\nclass Late(torch.Tensor): pass\nLate([1.0])\n" + LOOP,
    "a tensor as state": "for p in model.parameters():\n    optimizer.state[p] = p.detach().clone()\n" + LOOP,
    "a tensor subclass": with_loss("out.sum() * Mine([1.0, 2.0]).sum()", "class Mine(torch.Tensor): pass"),
    "swapped tensors": LOOP + "torch.utils.swap_tensors(model[2].bias, nn.Parameter(torch.ones(3)))\n" + LOOP,
}


def outcome(code):
    scope = execute(code)
    tensors = [*scope["model"].state_dict().values(), torch.get_rng_state()]
    return [tensor.numpy().tobytes() for tensor in tensors]


@pytest.mark.parametrize("name", PROGRAMS)
def test_weights_and_random_state_are_bit_identical(name):
    expected = outcome(PROGRAMS[name])
    with gradsleuth.watch(quiet=True) as run:
        actual = outcome(PROGRAMS[name])
    assert not run.internal_errors, run.internal_errors[0].traceback
    assert actual == expected


def test_pickles_hold_nothing_of_ours():
    code = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)\ntrain_on(*batches[0])\nscheduler.step()"
    with gradsleuth.watch(quiet=True):
        scope = execute(code)
        data = pickle.dumps([scope["model"], scope["optimizer"], scope["scheduler"]])
    assert b"gradsleuth" not in data
    assert pickle.loads(data)[0][0].weight.equal(scope["model"][0].weight)


@pytest.mark.parametrize(
    "mistake", ["model(inputs[:, :5])", "model(inputs).backward()", "optimizer.load_state_dict({})"]
)
@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 restores the frame on a bare raise")
def test_tracebacks_show_none_of_our_frames(mistake):
    def frames():
        with pytest.raises((RuntimeError, KeyError)) as caught:
            execute(f"train_on(*batches[0])\n{mistake}")
        return str(caught.value), [(frame.name, frame.lineno) for frame in traceback.extract_tb(caught.tb)]

    expected = frames()
    with gradsleuth.watch(quiet=True):
        assert frames() == expected


def test_a_warning_that_was_shown_once_is_not_shown_again():
    code = """
    import warnings
    for x, y in batches:
        warnings.warn("once")
        optimizer.zero_grad()
        loss_fn(model(x).softmax(1), y).backward()
        optimizer.step()
    pattern = "\\d"
    """
    with gradsleuth.watch(quiet=True) as run, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        execute(code)
    assert run.findings and [str(each.message) for each in caught].count("once") == 1
    assert sum("escape sequence" in str(each.message) for each in caught) == 1


def test_warnings_point_at_the_same_lines():
    def raised():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            execute("torch.optim.lr_scheduler.StepLR(optimizer, 5).step()\nnn.MSELoss()(model(inputs), inputs[0, :3])")
        return [(str(each.message), each.lineno) for each in caught]

    expected = raised()
    with gradsleuth.watch(quiet=True):
        assert raised() == expected
    assert len(expected) == 2


def test_no_tensor_is_kept_alive():
    with gradsleuth.watch(quiet=True):
        scope = execute("for x, y in batches[:3]:\n    out = model(x)\n    out.sum().backward()\n    optimizer.step()")
        weight = scope["model"][0].weight
        references = [weakref.ref(each) for each in (scope["out"], weight, weight.grad, scope["optimizer"])]
        del scope, weight
        gc.collect()
        assert [reference() for reference in references] == [None] * 4


def test_the_memory_map_behind_a_batch_can_be_closed_before_backward():
    code = """
    import mmap
    for _ in range(4):
        memory = mmap.mmap(-1, 5 << 20)
        x = torch.frombuffer(memory, dtype=torch.float32).view(-1, 8)
        model[0].register_forward_pre_hook(lambda layer, given: given[0][:16] + 1)
        loss = loss_fn(model(x), labels[:16])
        del x
        memory.close()
        loss.backward()
    """
    with gradsleuth.watch(quiet=True) as run:
        execute(code)
    assert not run.internal_errors


@pytest.mark.parametrize("name", ["torch.load", "random.seed", "numpy.random.seed"])
def test_patched_functions_can_be_pickled(name):
    original = pkgutil.resolve_name(name)
    with gradsleuth.watch(quiet=True):
        assert pkgutil.resolve_name(name) is not original
        pickled = pickle.dumps(pkgutil.resolve_name(name))
    assert b"gradsleuth" not in pickled
    assert type(pickle.loads(pickled)) is type(original)


def test_a_thread_that_trained_still_works_after_the_block():
    with ThreadPoolExecutor(1) as pool:
        with gradsleuth.watch(quiet=True):
            pool.submit(execute, "train_on(*batches[0])").result()
        assert pool.submit(lambda: torch.ones(2).sum().item()).result() == 2


def test_what_a_signal_handler_raises_inside_our_code_reaches_the_program(monkeypatch):
    def time_out(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    monkeypatch.setattr(values, "read_norms", lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError), gradsleuth.watch(quiet=True):
            execute(LOOP)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not hasattr(torch.nn.Module.train, "__wrapped__")
