"""Simulate an accelerator named "sim", which is host memory under another label, with its own backward thread.

A process must import this before its first backward pass, and can never drop it, so use it only in child processes:
`on_device("sim", codes)` in `programs` starts one. Views, autograd and copies between devices are PyTorch's own.

Waits
    Each call that would block on CUDA is appended to `waits`: `item()`, a download, `equal`, an operator whose
    result's size depends on values (`nonzero`, `masked_select`, `unique`, indexing by a mask), a blocking upload, which
    includes `torch.tensor(..., device=...)` and an index on the host, and every `synchronize()`. `our_waits()` returns
    those of gradsleuth's own code, each with its line.

The queue
    Results are computed at once, but the device can be busy. `queue.occupy(seconds)` gives it work on the wall clock,
    as does each of the program's operators that is in `seconds`. A wait sleeps until that work is done. A test that
    must not depend on time calls `queue.hold()`: the device then gets on only at a wait, or at `queue.advance()`.

    A download with `non_blocking=True` does not wait, unless it is a `copy_` into memory that is not pinned. Its values
    arrive when the queue reaches it and something looks: an operator, a wait, or the `query()` of a `torch.Event` or of
    `torch.accelerator.current_stream()`. Pin memory with `pin_memory()`, or with the `pin_memory=True` of
    `torch.empty`, `torch.zeros` or `torch.empty_like`.

Asserts
    What CUDA checks inside a kernel, such as an index, does not raise. The call returns, and `failure` is set, which
    every later operator and wait raises. If gradsleuth's own code made the call, it is appended to `offences`.

What a real device lacks
    With "cuda" or "mps" in `strict`, an operator of gradsleuth's own that has no kernel there raises, as does float64
    for "mps", unless the program has used it too. That is also appended to `offences`. An offence fails `on_device`,
    and any other process at its exit.

Also as on CUDA
    `torch.empty` holds NaN or huge integers. The device has its own random state, and `torch.autocast("sim")` works.
    Batch norm, attention and the cells of recurrent layers dispatch the operators that they do on CUDA.

Unlike CUDA
    There is one queue and one random state for both devices, "sim:0" and "sim:1". A backward pass that uses the second
    must run under `torch.autograd.set_multithreading_enabled(False)`. `torch.Generator("sim")` raises, and no tensor of
    the device can be sent to another process.
"""

import atexit
import collections
import os
import sys

import torch

calls = collections.Counter()
"""Call counts by operator, such as "addmm.default". A copy between devices is an "upload" or a "download"."""
faults = {}
"""Replacements for an operator, "upload" or "download". Each runs as `fault(kernel, *args, **kwargs)` on the host."""
seconds = {}
"""For how long each of the program's calls of an operator keeps the device busy."""
waits = []
"""A `Call` for each wait."""
strict = set()
"""The real devices whose limits gradsleuth's own operators must keep to."""
offences = []
"""A `Call` for each assert that gradsleuth has caused, and for each of its operators that was refused."""
failure = None
"""The error that every operator raises after an assert."""

from simulator import autocast, backend, callers, cuda_operators, kernels, queue  # noqa: E402 - they use the names above

backend.register()
DEVICE = torch.device("sim", 0)
kernels.register()
cuda_operators.register()
autocast.register()
callers.pass_for_pytorch()


def our_waits():
    return [wait for wait in waits if wait.line is not None]


def reset():
    """Make the device as good as new. `strict` and `faults` stay."""
    global failure
    failure = None
    queue.reset()
    for each in (calls, seconds, waits, offences, kernels.needed_by_program):
        each.clear()


@atexit.register
def _fail_at_an_offence():
    if offences:
        print("gradsleuth did this on the simulated device:", *offences, sep="\n  ", file=sys.stderr, flush=True)
        os._exit(70)
