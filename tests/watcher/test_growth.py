"""gradsleuth's memory stays bounded in a long run. Whatever is too large is sampled, and the report says so."""

import functools
import gc
import resource
import sys

import torch
from programs import LOOP, alarms, assert_silent, execute, run_with_report, script, watched

import gradsleuth
from gradsleuth.capture.control import instrumentation, sampling
from gradsleuth.capture.fingerprint import updates
from gradsleuth.capture.model import registry
from gradsleuth.capture.tape import graph, recorder
from gradsleuth.facts.tape import Phase

CHAIN = """
for x, y in batches[:{steps}]:
    optimizer.zero_grad()
    hidden = model(x)
    for _ in range({length}):
        hidden = -hidden
    loss_fn(hidden, y).backward()
    optimizer.step()
"""
MANY = """
model = nn.Sequential(model, *[nn.LayerNorm(3) for _ in range(20)])
optimizer = torch.optim.Adam(model.parameters())
"""


def test_a_graph_that_is_too_deep_is_walked_in_part(monkeypatch):
    monkeypatch.setattr(graph, "MAX_DEPTH", 50)
    run = assert_silent(CHAIN.format(steps=12, length=60))
    assert "only its latest nodes were walked" in str(run)
    assert "4 of 4 parameter tensors received gradients" in str(run)
    assert "nodes deep" in next(entry.reason for entry in run.not_checked if entry.rule == "gradient/dead-term")
    uncleared = CHAIN.format(steps=12, length=60).replace("optimizer.zero_grad()", "")
    assert [finding.rule for finding in alarms(watched(uncleared))] == ["loop/gradients-not-cleared"]


def test_a_graph_that_is_large_and_shallow_is_walked_whole(monkeypatch):
    monkeypatch.setattr(graph, "MAX_DEPTH", 50)
    wide = "loss_fn = lambda out, y: torch.stack([out[at % 16, y[at % 16]] for at in range(64)]).tanh().mean()\n"
    assert "sampled" not in str(assert_silent(wide + LOOP.replace("batches", "batches[:4]")))


def test_freeing_a_very_deep_graph_does_not_overflow_the_stack(tmp_path):
    """A stack of 2 MB holds some 9,000 nodes, so this is stricter than a longer graph on the usual 8 MB."""
    small_stack = functools.partial(resource.setrlimit, resource.RLIMIT_STACK, (2 << 20, 2 << 20))
    name = script(tmp_path, CHAIN.format(steps=1, length=12_500) + "del hidden")
    result, report = run_with_report(tmp_path, name, preexec_fn=small_stack)
    assert result.returncode == 0
    assert "nodes deep" in report["processes"][0]["sampled"]


def test_a_step_of_too_many_operators_says_so(monkeypatch):
    for module in (recorder, instrumentation):
        monkeypatch.setattr(module, "MAX_OPERATORS", 100)
    assert "only the first of them were audited" in str(assert_silent(CHAIN.format(steps=12, length=200)))


def test_too_many_tensors_are_sampled_and_all_their_gradients_are_measured(monkeypatch):
    for module in (registry, instrumentation):
        monkeypatch.setattr(module, "MAX_WEIGHTS", 10)
    run = assert_silent(MANY + LOOP)
    assert "44 of 44 parameter tensors received gradients" in str(run)
    assert "were checked for moving" in str(run)
    left_out = MANY.replace("model.parameters()", "list(model.parameters())[1:]")
    assert [finding.rule for finding in alarms(watched(left_out + LOOP))] == ["update/not-in-optimizer"]


def test_what_we_hold_does_not_grow_with_the_steps():
    blocks = []

    def count():
        gc.collect()
        blocks.append(sys.getallocatedblocks())

    with gradsleuth.watch(quiet=True):
        # The second part spans two of the longest intervals between scheduled samples.
        execute("for n in (205, 103):\n    for x, y in batches * n:\n        train_on(x, y)\n    count()", count=count)
    assert blocks[1] - blocks[0] < 103 * 40 / 4, blocks


def test_a_long_step_has_its_backward_operators_recorded_once_and_is_still_judged(monkeypatch):
    monkeypatch.setattr(sampling, "LONG_TAPE", 10)
    close, backward = recorder.Recorder.close, []

    def counting(self):
        if any(each.phase is Phase.FORWARD for each in self.operators):
            backward.append(any(each.phase is Phase.BACKWARD for each in self.operators))
        close(self)

    monkeypatch.setattr(recorder.Recorder, "close", counting)
    code = CHAIN.format(steps=12, length=10).replace("loss_fn(hidden", "loss_fn(hidden.softmax(1)")
    assert [finding.rule for finding in alarms(watched(code, deep_at=[3]))] == ["loss/squashed-twice"]
    assert backward[:3] == [True, False, True]


def test_a_large_model_has_a_spread_of_its_tensors_sketched():
    tensors = [torch.empty(size, device="meta") for size in (1 << 20, 10) * 64]
    chosen = list(updates._spread(tensors, 1 << 24))
    assert all(chosen[1::2])
    assert chosen[::2] == [False, False, False, True] * 16
