"""Both checks leave everything as it was, hide from an outer watcher, and refuse bad input."""

import contextlib
import copy
import random

import numpy
import pytest
import torch
from programs import LOOP, alarms, python, run_with_report, script, watched
from torch import nn

import gradsleuth

both = pytest.mark.parametrize(
    "check",
    [
        lambda model, loss, optimizer: gradsleuth.check_gradients(model, loss),
        lambda model, loss, optimizer: gradsleuth.check_overfit(model, loss, optimizer, steps=12),
    ],
    ids=["gradients", "overfit"],
)
CHECKS = """\
import gradsleuth
def check():
    loss = lambda: loss_fn(model(batches[0][0]), batches[0][1])
    assert not gradsleuth.check_gradients(model, loss)
    other = torch.optim.SGD(copy.deepcopy(model).parameters())
    assert gradsleuth.check_overfit(model, loss, other, steps=15)[0].rule == "update/wrong-parameters"
"""
MID_STEP = """\
for step, (x, y) in enumerate(batches):
    optimizer.zero_grad()
    value = loss_fn(model(x), y)
    if step == 2:
        check()
    value.backward()
    if step == 5:
        check()
    optimizer.step()
"""


class StatefulModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        self.spare = nn.Parameter(torch.ones(2))
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("wide", torch.zeros(1).expand(3))
        self.calls, self.history, self.plain = 0, [], torch.zeros(2)

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.plain += 1
        self.total = self.total + 1
        self.last = self.layers(x + random.random() + numpy.random.rand())
        self.layers[2].train(self.calls % 2 == 0)
        return self.last


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.critic = StatefulModel(), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
        self.x = torch.randn(6, 4, requires_grad=True)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 10)
        self.calls_left = -1
        self.loss().backward()
        self.optimizer.step()

    def loss(self):
        result = self.critic(self.model(self.x)).square().mean()
        self.calls_left -= 1
        if self.calls_left == 0:
            raise KeyError("from the loss")
        return result

    def state(self):
        modules = [*self.model.modules(), *self.critic.modules()]
        tensors = [t for m in (self.model, self.critic) for t in (*m.parameters(), *m.buffers())] + [self.x]
        tensors += [t.grad for t in tensors if t.grad is not None] + [self.model.plain]
        tensors += [t for state in self.optimizer.state.values() for t in state.values()]
        return (
            [(id(t), t.data_ptr(), t._version, t.dtype, t.requires_grad, t.tolist()) for t in tensors],
            [{name: id(value) for name, value in vars(each).items()} for each in (*modules, self.optimizer)],
            [len(module._forward_hooks) for module in modules],
            copy.deepcopy((self.model.history, self.optimizer.state_dict()["param_groups"])),
            (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
            (numpy.random.get_state()[2:], torch.is_grad_enabled()),
        )


@both
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_everything_is_restored(check, mode):
    training = Training()
    with mode():
        before = training.state()
        findings = check(training.model, training.loss, training.optimizer)
        assert training.state() == before
    assert not [finding for finding in findings if finding.severity != "note"]


@both
@pytest.mark.parametrize("calls", [1, 2, 7])
def test_everything_is_restored_when_the_loss_raises(check, calls):
    training = Training()
    before, training.calls_left = training.state(), calls
    with pytest.raises(KeyError, match="from the loss"):
        check(training.model, training.loss, training.optimizer)
    assert training.state() == before


@both
def test_a_graph_that_waits_for_its_backward_pass_survives(check):
    encoder, model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1)
    features = encoder(torch.randn(3, 4))
    pending = model(features).square().mean()
    check(model, lambda: model(features).square().mean(), torch.optim.SGD(model.parameters(), lr=0.1))
    assert encoder[0].weight.grad is None
    pending.backward()


@both
def test_a_batch_that_the_model_overwrites_is_restored(check):
    model, x = nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(4, 1)), torch.randn(3, 4)
    before = x.clone()
    check(model, lambda: model(x).square().mean(), torch.optim.SGD(model.parameters(), lr=0.1))
    assert torch.equal(x, before)


@both
def test_hooks_that_act_elsewhere_do_not_run(check):
    training, calls = Training(), []
    training.optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    training.model.layers[0].bias.register_post_accumulate_grad_hook(lambda _: calls.append("gradient"))
    check(training.model, training.loss, training.optimizer)
    assert not calls
    training.loss().backward()
    training.optimizer.step()
    assert calls == ["gradient", "step"]


def test_a_watch_block_sees_only_the_real_training():
    run = watched(CHECKS + "check()\n" + MID_STEP)
    assert not run.findings
    assert "watched 40 backward passes and 40 optimizer steps" in str(run)


def test_a_watch_block_still_finds_the_real_fault():
    run = watched(CHECKS + MID_STEP.replace("optimizer.zero_grad()", "pass"))
    assert [finding.rule for finding in alarms(run)] == ["loop/gradients-not-cleared"]


def test_the_command_line_sees_only_the_real_training(tmp_path):
    result, report = run_with_report(tmp_path, script(tmp_path, CHECKS + "check()\n" + LOOP))
    assert (result.returncode, report["findings"]) == (0, [])
    assert "watched 40 backward passes" in result.stderr


def test_the_import_does_not_import_torch(tmp_path):
    assert python(tmp_path, "-c", "import sys, gradsleuth; print('torch' in sys.modules)").stdout == "False\n"


@both
def test_bad_input(check):
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    optimizer, earlier = torch.optim.SGD(model.parameters()), model(x)
    for given, loss, kind, cause in [
        (model, model(x).sum(), TypeError, "computed already"),
        (model, None, TypeError, "must be a function"),
        (model, nn.MSELoss(), TypeError, "needs input, target"),
        (model, lambda: model(x), ValueError, r"shape \[3, 2\]"),
        (model, lambda: model(x).sum().item(), TypeError, "leave out .item"),
        (model, lambda: model(x).argmax(), TypeError, "floating-point"),
        (model, lambda: earlier.sum(), ValueError, "computed earlier"),
        (model.parameters(), lambda: model(x).sum(), TypeError, "torch.nn.Module"),
        (nn.ReLU(), x.sum, ValueError, "has no parameters"),
        (nn.Linear(2, 2).requires_grad_(False), x.sum, ValueError, "requires_grad=False"),
        (nn.LazyLinear(2), x.sum, ValueError, "not initialised"),
    ]:
        with pytest.raises(kind, match=cause):
            check(given, loss, optimizer)


def test_bad_steps_and_optimizer():
    training = Training()
    with pytest.raises(ValueError, match="at least 1"):
        gradsleuth.check_overfit(training.model, training.loss, training.optimizer, steps=0)
    with pytest.raises(TypeError, match="integer"):
        gradsleuth.check_overfit(training.model, training.loss, training.optimizer, steps=1.5)
    with pytest.raises(TypeError, match="Optimizer"):
        gradsleuth.check_overfit(training.model, training.loss, training.scheduler)
