"""On the fast path, facts are buffered. The rules must still receive exactly what they would have received at once."""

import sys

import pytest
from programs import alarms, execute, watched

import gradsleuth
from gradsleuth.capture.control import bus, call_cache, call_tracing, sampling, step_time
from gradsleuth.capture.core.budget import LIMITS, Work
from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.facts.base import on
from gradsleuth.facts.loop import Update, ZeroGrad
from gradsleuth.rules.loop.clip_limit import ClipLimit

LOOP = """
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.9)
for step, (x, y) in enumerate(batches * 5, 1):
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    {before}
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    {update}
    scheduler.step()
    {after}
"""


def loop(before="", update="optimizer.step()", after=""):
    return LOOP.format(before=before, update=update, after=after)


@pytest.fixture(autouse=True)
def _reach_the_fast_path_soon(monkeypatch):
    monkeypatch.setattr(call_tracing, "OPENING_STEPS", 10)
    monkeypatch.setitem(LIMITS, Work.CALL_TRACING, (0.4, 0))
    monkeypatch.setattr(sampling, "FIRST_SCHEDULED", 10_000)
    monkeypatch.setattr(bus, "MAX_SECONDS", 1e6)


def received(monkeypatch, code):
    """Return each routine fact as a rule received it, and how many facts had waited in the buffer."""
    log, late, deliver = [], [], bus.EventBus._deliver_buffer

    @on(*bus.ROUTINE - {ZeroGrad})  # A repeated `zero_grad` is not delivered.
    def on_fact(rule, fact):
        numbers = [getattr(fact, name, None) for name in ("step", "loss", "rates", "with_gradient")]
        log.append((type(fact), fact.site.line, *numbers, type(fact) is Update and fact.optimizer.updates))

    def counting(self, recorded):
        late.append(len(self._buffer) - 1)
        deliver(self, recorded)

    with monkeypatch.context() as patch:
        patch.setattr(ClipLimit, "on_fact", on_fact, raising=False)
        patch.setattr(bus.EventBus, "_deliver_buffer", counting)
        watched(code, ignore="kernel")
    return log, sum(late)


@pytest.mark.parametrize("update", ["optimizer.step()", "step % 3 or optimizer.step()"])
def test_the_rules_receive_the_same_facts_in_the_same_order(monkeypatch, update):
    buffered, late = received(monkeypatch, loop(update=update))
    monkeypatch.setattr(bus, "MAX_STEPS", 0)
    assert received(monkeypatch, loop(update=update)) == (buffered, 0)
    assert late > len(buffered) / 3


def test_repeated_calls_make_no_fact_until_they_are_received(monkeypatch):
    general, add = [], call_cache.CallCache.add
    monkeypatch.setattr(call_cache.CallCache, "add", lambda *args: (general.append(type(args[1])), add(*args)))
    code = "for x, y in batches * 15:\n    train_on(x, y)"
    buffered, late = received(monkeypatch, code)
    assert 0 < len(general) < late / 4
    monkeypatch.setattr(bus, "MAX_STEPS", 0)
    assert received(monkeypatch, code)[0] == buffered


def test_an_error_in_a_repeated_call_is_the_programs_own():
    code = "for step, (x, y) in enumerate(batches * 5):\n    loss = loss_fn(model(x), y)\n"
    code += "    for _ in range(1 + (step == 170)):\n        optimizer.zero_grad()\n        loss.backward()\n"
    with pytest.raises(RuntimeError, match="a second time") as raised, gradsleuth.watch(quiet=True) as run:
        execute(code + "        optimizer.step()")
    assert not [
        entry for entry in raised.traceback if authors[str(entry.path)] is Author.GRADSLEUTH
    ] or sys.version_info < (3, 11)
    assert [finding.severity for finding in run.findings] == ["error"]


@pytest.mark.parametrize(
    ("code", "rule", "latest"),
    [
        (loop(before="loss = loss + (loss - 1e3 * (step == 150)).log()"), "numerics/born-in-forward", 151),
        (loop(update="step >= 150 and optimizer.zero_grad(); optimizer.step()"), "loop/cleared-before-step", 160),
        (loop(after="if step == 150: optimizer.param_groups[0]['lr'] = -0.1"), "loop/zero-learning-rate", 200),
    ],
)
def test_a_fault_that_begins_on_the_fast_path_is_found(code, rule, latest):
    found = alarms(watched(code, ignore="kernel"))
    assert [finding.rule for finding in found] == [rule]
    assert all(149 <= finding.step <= latest for finding in found)


def test_a_step_limit_and_a_deep_step_take_effect_on_the_exact_step():
    with gradsleuth.watch(steps=157, deep_at=[141], quiet=True, ignore="kernel") as run:
        execute(loop())
    assert "watched 157 backward passes and 157 optimizer steps" in str(run)
    assert "7 of them operator by operator" in str(run)


@pytest.mark.parametrize("call", ["model", "predict"])
def test_a_slow_model_is_traced_again_for_an_evaluation_that_nothing_announces(monkeypatch, call):
    monkeypatch.setattr(call_tracing, "OPENING_STEPS", 640)
    monkeypatch.setattr(step_time, "QUICK_SECONDS", 0)
    code = f"""
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
predict = lambda x: model(x)
for epoch in range(2):
    for x, _ in batches:
        optimizer.zero_grad()
        (predict(x) - x).square().mean().backward()
        optimizer.step()
    model.training = False
    scores = [{call}(test_x).square().mean() for test_x in inputs.repeat(4, 1).expand(16, -1, -1) * 2]
    model.training = True
"""
    assert [finding.rule for finding in alarms(watched(code, ignore="kernel"))] == ["memory/evaluation-builds-graphs"]
