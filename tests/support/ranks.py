"""Run small programs on real gloo ranks. One set of them runs many programs."""

import contextlib
import datetime
import gc
import itertools
import types
import warnings
from pathlib import Path

import torch.distributed as dist
from forked import in_children
from programs import cached_as_bytes, execute
from torch.nn.parallel import DistributedDataParallel

import gradsleuth
from gradsleuth.record.state import Record

TIMEOUT = datetime.timedelta(seconds=120)

_groups = itertools.count()


@cached_as_bytes
def on_ranks(codes, world=2, **options):
    """Return the outcome of each program in the tuple `codes`, by its code.

    Each program runs after the prelude of `programs`, in a new process group, with the names `dist`, `rank` and
    `DistributedDataParallel`. An outcome has the merged `findings` and `not_checked`, the text of the first `error`
    that a rank raised, and `results`, which is each rank's global `result`. `options` are for `watch()`.
    """
    each = launch(_run_all, (codes, options), world)
    return {code: _merge([outcomes[code] for outcomes in each]) for code in codes}


def launch(function, arguments, world=2):
    """Return the result of `function(rank, world, *arguments)` on each rank. The ranks share an empty folder."""
    return in_children(_serve, [(function, rank, world, arguments) for rank in range(world)])


def _merge(outcomes):
    record = Record(
        [outcome.process for outcome in outcomes], rules=[each.rule for each in outcomes[0].process.coverage]
    )
    assert not record.internal_errors, record.internal_errors[0].traceback
    return types.SimpleNamespace(
        findings=record.findings,
        not_checked=record.not_checked,
        coverage=record.coverage,
        error=next((outcome.error for outcome in outcomes if outcome.error is not None), None),
        results=[outcome.result for outcome in outcomes],
        record=record,
    )


def _serve(function, rank, world, arguments):
    warnings.simplefilter("ignore")
    return function(rank, world, *arguments)


def _run_all(rank, world, codes, options):
    return {code: run_in_group(code, rank, world, options) for code in codes}


def run_in_group(code, rank, world, options):
    """Run `code` in a new process group, and return its outcome. If `options` is None, the code is not watched."""
    error = result = None
    store = Path(f"store-{next(_groups)}").absolute()
    try:
        with contextlib.nullcontext() if options is None else gradsleuth.watch(quiet=True, **options) as run:
            dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=world, timeout=TIMEOUT)
            result = execute(code, dist=dist, rank=rank, DistributedDataParallel=DistributedDataParallel).get("result")
            dist.barrier()
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as raised:
        error = str(raised)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    if error is not None:
        gc.collect()  # A live DDP wrapper would keep the group's connections open, and the other rank would wait.
    return types.SimpleNamespace(process=None if run is None else run._writer.process, error=error, result=result)
