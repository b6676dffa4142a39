"""Count the steps and updates of the training loop, and know which thread runs it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from gradsleuth.capture.core import values
from gradsleuth.capture.core.threads import TrainingThreads

_internals: Any = torch._C
_HAS_CUDA = torch.backends.cuda.is_built()


class StepClock:
    """Also keeps the schedule of the fast path, on which the loop's calls are only buffered and no hook runs."""

    def __init__(self) -> None:
        self.step = 0
        """The number of outermost backward passes that have returned."""
        self.updates = 0
        """The number of optimizer steps that have returned."""
        self.fast_until: float = 0
        """The fast path lasts until the backward pass of this step returns. Setting it to 0 ends the fast path."""
        self.wake_ups: list[Callable[[], float]] = []
        """Each function returns the next step at whose end one component needs its hooks to run."""
        self.threads = TrainingThreads(lambda: self.step)

    def start_fast_path(self) -> None:
        self.fast_until = min([wake_up() for wake_up in self.wake_ups])

    def is_fast(self) -> bool:
        """Return whether the current call is on the fast path. If so, it is a training call outside any backward."""
        return (
            self.step < self.fast_until
            and threading.get_ident() == self.threads.ident
            and _internals._current_graph_task_id() == -1
            and not _internals._len_torch_dispatch_stack()
            and not _internals._are_functorch_transforms_active()
            and not (_HAS_CUDA and not values.is_real_run())
        )

    def is_training_call(self) -> bool:
        """Return whether the current call belongs to the watched training loop, which may have moved to this thread."""
        if not values.is_real_run() or _internals._are_functorch_transforms_active():
            return False
        return threading.current_thread() is self.threads.watched or values.in_backward() or self.threads.admit()

    def on_training_thread(self) -> bool:
        """Return whether this is the thread that is watched. While no thread trains, every thread counts."""
        thread = self.threads.watched
        return thread is None or thread is threading.current_thread() or not thread.is_alive()
