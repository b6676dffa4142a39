"""The run trace that `compare` reads has accurate sketches, stays small, and does not change the training."""

import base64
import json
import shutil
import struct

import pytest
import torch
from programs import LOOP, execute
from recording import record
from torch.optim.optimizer import _global_optimizer_pre_hooks

import gradsleuth
from gradsleuth.capture.core import values
from gradsleuth.capture.fingerprint import sketches
from gradsleuth.comparison import gaps
from gradsleuth.record import trace_writer
from gradsleuth.record.trace_reader import read_traces


def sketch(tensor, **options):
    sketcher = sketches.Sketcher()
    with values.unobserved():
        operand = sketcher.take(tensor, **options)
        sketcher.fetch()
    return operand


@pytest.mark.parametrize("shape", [(7, 5), (700, 900), (2, 300_001)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_sketch_ignores_layout_and_notices_order(shape, dtype):
    tensor = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).relu().to(dtype)
    spaced = torch.zeros(*shape, 2, dtype=dtype)[..., 1].copy_(tensor)
    assert sketch(tensor) == sketch(tensor.t().contiguous().t()) == sketch(spaced)
    assert gaps.gap(sketch(tensor), sketch(tensor.flip(0))) > 0.2


def test_a_sketch_notices_one_last_bit_and_measures_distance():
    generator = torch.Generator().manual_seed(0)
    tensor, noise = (torch.randn(600_000, generator=generator) for _ in range(2))
    nudged = tensor.clone()
    nudged[-1] = nudged[-1].nextafter(torch.tensor(9.0))
    assert 0 < gaps.gap(sketch(tensor), sketch(nudged)) < 1e-6
    assert 0.5e-3 < gaps.gap(sketch(tensor), sketch(tensor + 1e-3 * noise)) < 2e-3


def test_tensors_that_cannot_be_read_have_no_sketch():
    for tensor in (torch.empty(3, device="meta"), torch.eye(3).to_sparse(), torch.ones(1).expand(1 << 30)):
        assert sketch(tensor).sketch is None


def test_a_small_batch_cannot_be_read_from_its_sketch(tmp_path):
    code = "x = torch.arange(1, 9) * 1.0625\nfor _ in range(3):\n    train_on(x[None], labels[:1])\n"
    (path,) = record(tmp_path, code).glob("trail-*")
    tapes = [entry for entry in map(json.loads, path.read_text().splitlines()) if entry["kind"] == "tape"]
    packed = [base64.b64decode(row[4]) for tape in tapes for row in tape["tensors"] if row[0] == [1, 8]]
    numbers = [struct.unpack(f"<{len(each) // 4 - 2}f", each[8:]) for each in packed]
    assert numbers and all(len(each) == 2 for each in numbers)


def test_keeping_a_trace_changes_nothing(tmp_path):
    code = "model.insert(2, nn.Dropout())\noptimizer = torch.optim.Adam(model.parameters())\n" + LOOP
    plain, state, hooks = execute(code)["model"].state_dict(), torch.get_rng_state(), len(_global_optimizer_pre_hooks)
    record(tmp_path, code + f"torch.save(model.state_dict(), {str(tmp_path / 'weights')!r})")
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(torch.load(tmp_path / "weights"), plain, rtol=0, atol=0)
    assert len(_global_optimizer_pre_hooks) == hooks


def test_without_a_folder_nothing_is_sketched():
    sketches._patterns.cache_clear()
    with gradsleuth.watch(quiet=True):
        execute(LOOP)
    assert not sketches._patterns.cache_info().currsize


def test_a_folder_that_fails_ends_only_the_trace(tmp_path):
    lose = f"import shutil\nshutil.rmtree({str(tmp_path / 'runs')!r})\n"
    record(tmp_path / "runs", LOOP + lose + LOOP + f"open({str(tmp_path / 'done')!r}, 'w').close()")
    assert (tmp_path / "done").exists()
    assert list(tmp_path.rglob("process-*")) and not list(tmp_path.rglob("trail-*"))


def test_a_long_run_stays_small(tmp_path):
    file = trace_writer.TraceWriter(tmp_path, None)
    losses = torch.rand(600_000).add(1).tolist()
    for step, loss in enumerate(losses, 1):
        file.reading(step, loss if step % 7 else None, 0.1, None)
    file.end(len(losses))
    ((trace,), damage) = read_traces(tmp_path)
    assert not damage and sum(path.stat().st_size for path in tmp_path.iterdir()) < 2_000_000
    assert trace.readings[200_000] == (losses[199_999], pytest.approx(0.1), None)
    assert trace.readings[600_000].loss == losses[-1] and trace.readings[7].loss is None


def test_a_trace_cut_at_any_byte_opens(tmp_path):
    (path,) = record(tmp_path, "batches = batches[:2]\n" + LOOP).glob("trail-*")
    whole = shutil.copy(path, tmp_path / "whole").read_bytes()
    for length in range(0, len(whole), 997):
        path.write_bytes(whole[:length])
        traces, damage = read_traces(path.parent)
        assert not damage and not any(trace.ended for trace in traces)
