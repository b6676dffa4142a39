"""A step's time is split into its parts. The programs sleep, which gives lower bounds that hold on any machine."""

import json

import pytest
import torch
from programs import LOOP, execute

from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record.state import Record
from gradsleuth.record.writer import Writer
from gradsleuth.reports import json_report, text, trace
from gradsleuth.watcher.watcher import Watcher

NAP = 0.002
SLEEPY = f"""
import time
nap = lambda *_: time.sleep({NAP})
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 30
    def __getitem__(self, index):
        nap()
        return batches[index]
loader = torch.utils.data.DataLoader(Slow(), batch_size=None)
model[1].register_forward_hook(nap)
model[0].weight.register_hook(nap)
optimizer.register_step_pre_hook(nap)
"""


def recorded(code, timed_steps=None, **settings):
    watcher = Watcher(Settings(("device/starving-loader",), **settings), Writer(None))
    if timed_steps is not None:
        stopwatch = watcher._collectors.stopwatch
        original = stopwatch.on_timed_step
        stopwatch.on_timed_step = lambda timed, timeline: (timed_steps.append(timed), original(timed, timeline))
    watcher.start()
    try:
        execute(code)
    finally:
        watcher.finish(Ending.COMPLETED)
    record = Record([watcher.writer.process], status=0)
    assert not record.internal_errors, record.internal_errors[0].traceback
    return record


@pytest.mark.parametrize(
    "loop",
    [
        "for x, y in loader:\n    train_on(x, y)\n    nap()",
        "for x, y in loader:\n    optimizer.step(lambda: loss_fn(model(x), y).backward())\n    nap()",
    ],
)
def test_each_part_gets_its_own_time(loop):
    record = recorded(SLEEPY + loop)
    parts = json.loads(json_report.render(record))["processes"][0]["time"]["parts"]
    assert parts.pop("transfers") == 0
    assert set(parts) == {"data_loading", "forward", "backward", "optimizer", "other"}
    assert all(seconds > 0.8 * NAP for seconds in parts.values()), parts
    assert "a step takes" in text.plain(text.report(record))


def test_a_transform_that_is_a_module_is_part_of_data_loading():
    """The transforms of torchvision are modules, for example."""
    transform = "loader.collate_fn = nn.Identity()\nloader.collate_fn.register_forward_hook(nap)\n"
    parts = recorded(SLEEPY + transform + LOOP.replace("batches", "loader")).processes[0].timing.parts
    assert parts["data_loading"] > 1.6 * NAP and parts["forward"] > 0.8 * NAP, parts


def test_few_steps_are_timed_and_none_that_is_measured():
    timed_steps = []
    record = recorded(LOOP.replace("batches", "batches * 25"), timed_steps, deep_at=(20, 21))
    steps = [timed.step for timed in timed_steps]
    assert 20 < len(steps) < 60
    assert not {*range(1, 11), 20, 21} & set(steps)
    assert max(steps) > 500
    assert record.processes[0].timing.clock == "cpu"


def test_a_short_run_says_that_nothing_was_timed():
    record = recorded(LOOP.replace("batches", "batches[:8]"))
    assert json.loads(json_report.render(record))["processes"][0]["time"] is None
    assert "no step was timed" in text.plain(text.report(record))


def test_a_step_with_an_evaluation_in_it_is_not_timed():
    code = """
for step, (x, y) in enumerate(batches, 1):
    train_on(x, y)
    with torch.no_grad():
        for x, y in torch.utils.data.DataLoader(batches[:3], batch_size=None) if step % 2 else ():
            model(x)
"""
    timed_steps = []
    recorded(code, timed_steps)
    assert {timed.step % 2 for timed in timed_steps} == {1}


def test_the_trace_holds_one_step_with_its_modules():
    events = json.loads(trace.render(recorded(SLEEPY + "for x, y in loader:\n    train_on(x, y)", trace=True)))
    spans = {event["name"]: event for event in events["traceEvents"] if event["ph"] == "X"}
    order = [spans[name]["ts"] for name in ("optimizer", "data loading", "forward", "backward")]
    assert order == sorted(order)
    forward, layer = spans["forward"], spans["model.1"]
    assert forward["ts"] <= layer["ts"] < layer["ts"] + layer["dur"] <= forward["ts"] + forward["dur"]
    assert layer["dur"] >= NAP * 1e6


def test_one_stall_is_not_reported_as_a_slow_dataloader():
    code = SLEEPY.replace("        nap()", "        time.sleep(0.5 * (index == 25))")
    assert not recorded(code + "for x, y in loader:\n    train_on(x, y)").findings


def test_a_compiled_model_is_timed_without_compiling_again():
    code = """
graphs = []
model = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
"""
    assert recorded(code + LOOP + "assert len(graphs) == 1").processes[0].timing.parts["forward"] > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda_queued_work_goes_to_the_part_that_queued_it():
    code = """
model.cuda()
model[1].register_forward_hook(lambda *_: torch.cuda._sleep(20_000_000))
for x, y in batches * 2:
    train_on(x.cuda(), y.cuda())
torch.cuda.synchronize()
"""
    timing = recorded(code).processes[0].timing
    assert timing.clock == "device"
    assert timing.parts["transfers"] > 0
    assert max(timing.parts, key=timing.parts.get) == "forward"
