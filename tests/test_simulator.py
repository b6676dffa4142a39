"""The simulated device does what its docstring says, since every test on it relies on that. One child runs them all."""

import copy
import functools
import traceback

import pytest
import torch
from forked import in_children
from programs import need_simulator
from torch import nn

from gradsleuth.capture.core import values

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@check
def what_blocks_on_cuda_is_a_wait(simulator, device):
    x = torch.arange(6.0, device=device)
    mask, index = x > 2, torch.arange(2, device=device)
    blocking = [
        *(x.cpu, x.tolist, x[0].item, x.nonzero, x.unique, torch.accelerator.synchronize, lambda: x[mask]),
        *(lambda: x.equal(x), lambda: x.masked_select(mask), lambda: x[[0, 1]], lambda: torch.ones(2).to(device)),
        *(lambda: torch.tensor([1], device=device), lambda: torch.empty(6).copy_(x, non_blocking=True)),
    ]
    queued = [x.sum, lambda: x[index], lambda: x.to("cpu", non_blocking=True), lambda: x.masked_fill(mask, 1.0)]
    counts = []
    for call in (*blocking, *queued, lambda: torch.ones(2).pin_memory().to(device, non_blocking=True)):
        simulator.waits.clear()
        call()
        counts.append(len(simulator.waits))
    assert counts == [1] * len(blocking) + [0] * (len(queued) + 1), counts
    x.cpu()
    values.number(x[0], anywhere=True)
    assert [wait.line.partition(":")[0] for wait in simulator.our_waits()] == ["capture/core/values.py"]


@check
def a_download_arrives_when_the_queue_reaches_it(simulator, device):
    simulator.queue.hold()
    x, pinned, event = torch.ones(2, device=device), torch.zeros(2, pin_memory=True), torch.Event()
    fresh = x.to("cpu", non_blocking=True)
    pinned.copy_(x, non_blocking=True)
    event.record()
    x.add_(1)
    assert not event.query() and fresh.isnan().all() and not pinned.any()
    simulator.queue.advance()
    assert event.query() and fresh.tolist() == pinned.tolist() == [1, 1] and not simulator.waits
    simulator.queue.hold(False)
    simulator.queue.occupy(3600)
    assert not torch.accelerator.current_stream().query()


@check
def an_assert_is_raised_by_every_later_call(simulator, device):
    x = torch.full((3,), 2.0, device=device)
    for bad in (
        lambda: x[x.long() + 1],
        lambda: x.masked_scatter(x > 0, x[:1]),
        lambda: nn.functional.binary_cross_entropy(x, x / 4),
        lambda: torch.multinomial(-x, 1, replacement=True),
        lambda: x[torch.empty(1, dtype=torch.long, device=device)],
    ):
        bad()
        for later in (x.sum, x.cpu, torch.accelerator.synchronize):
            with pytest.raises(RuntimeError, match="device-side assert"):
                later()
        assert not simulator.offences
        simulator.reset()
    with pytest.raises(IndexError):
        x.sum(3)
    assert torch.empty(3, device=device).isnan().all()


@check
def the_device_has_its_own_random_state(simulator, device):
    torch.manual_seed(0)
    host, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first = torch.rand(4, device=device)
    assert torch.get_rng_state().equal(host) and not first.equal(torch.rand(4, device=device))
    torch.sim.set_rng_state(state)
    assert first.equal(torch.rand(4, device=device))


@check
def autocast_lowers_products_and_widens_losses(simulator, device):
    layer, x = nn.Linear(4, 4).to(device), torch.ones(2, 4, device=device)
    with torch.autocast("sim", torch.bfloat16):
        hidden = layer(x).relu()
        loss = nn.functional.mse_loss(hidden, x)
    loss.backward()
    assert (hidden.dtype, loss.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


@check
def operators_of_cuda_agree_with_the_cpu(simulator, device):
    for name, layer in {
        "cudnn_batch_norm": nn.BatchNorm1d(4),
        "_scaled_dot_product_efficient_attention": nn.TransformerEncoderLayer(4, 2, 8, 0.0),
        "_thnn_fused_lstm_cell": nn.LSTM(4, 4),
        "_thnn_fused_gru_cell": nn.GRU(4, 4),
    }.items():
        x, weights, results = torch.randn(3, 4, 4), torch.randn(3, 4, 4), []
        for place in ("cpu", device):
            output = layer.to(place)(x.to(place))
            output = output[0] if type(output) is tuple else output
            gradients = torch.autograd.grad((output * weights.to(place)).sum(), list(layer.parameters()))
            results.append([each.detach().cpu() for each in (output, *gradients)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        assert simulator.calls[f"{name}.default"]


@check
def a_model_can_be_moved_copied_and_split_over_two_devices(simulator, device):
    first = nn.Linear(2, 2)
    weight, second = first.weight, copy.deepcopy(first.to(device)).to("sim:1")
    hidden = first(copy.deepcopy(torch.arange(2, device=device) % 2).float())
    with pytest.raises(RuntimeError, match="sim:0 and sim:1"):
        second(hidden)
    with torch.autograd.set_multithreading_enabled(False):
        second(hidden.to("sim:1")).sum().backward()
    assert [str(each.grad.device) for each in (weight, second.weight)] == ["sim:0", "sim:1"]


def _perform():
    import simulator

    errors = {}
    for function in CHECKS:
        simulator.reset()
        try:
            function(simulator, simulator.DEVICE)
        except (Exception, pytest.fail.Exception):  # noqa: BLE001 - the parent reports it
            errors[function.__name__] = traceback.format_exc()
    return errors


@functools.cache
def errors():
    need_simulator()
    return in_children(_perform, [()])[0]


@pytest.mark.parametrize("name", [function.__name__ for function in CHECKS])
def test_simulator(name):
    assert name not in errors(), errors()[name]
