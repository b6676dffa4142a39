"""Keep a copy of the program short: end its epochs and its long evaluations early, and then stop it."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches, as_hook, disguise
from gradsleuth.capture.core.values import has_ranks
from gradsleuth.facts.findings import CopyChanges
from gradsleuth.facts.settings import Settings
from gradsleuth.interventions import eager, saves_seen
from gradsleuth.interventions.clock import Clock
from gradsleuth.watcher import process

SECONDS = 8.0  # The program trains as it is for this long after its first step,
MIN_STEPS = 12  # for at least this many steps, which is the most that a rule needs,
MIN_UPDATES = 6  # and for this many updates, which the rules about updates need,
MAX_SECONDS = 40.0  # unless those take longer than this.
LAST_SECONDS = 4.0  # It then goes on with short epochs for this long, to reach what comes after its loop,
LAST_STEPS = 8  # and for at least this many steps, by when it has evaluated and saved.
BATCHES = 8  # A short epoch has at least this many batches, so that no rule takes it for a single step.
MAX_WINDOW = 64  # It ends after an update, unless this many more batches have brought none.
EVALUATION_SECONDS = 3.0  # An evaluation is ended after this long,
FIRST_EVALUATION_SECONDS = 10.0  # or this long before the first step, when it may be preparing the training data.
RANK_STEPS = 64  # Ranks must all act on the same step or batch, so these counts take the place of their clocks.
RANK_LAST_STEPS = 24
RANK_EVALUATION_BATCHES = 64


@dataclass
class _Epoch:
    clock: Clock
    first_step: int
    updates: int
    """The number of updates when the dataloader gave its latest batch."""
    batches_without_update: int = 0
    calls_model: bool = False


class ShortRun:
    """Ends long evaluations early. If `cuts_epochs`, it does the same to epochs after a while, and then stops."""

    def __init__(self, patches: Patches, note: Callable[..., None], *, cuts_epochs: bool) -> None:
        """`note` is called with a field of `CopyChanges`, before that change is made."""
        self._patches, self._note, self._cuts_epochs = patches, note, cuts_epochs
        self.steps = self._updates = 0
        self._clock, self._thread = Clock(), threading.get_ident()
        self._long_at: int | None = None
        self._has_cut_epoch = False
        self._epochs: IdentityMap[object, _Epoch] = IdentityMap()
        self._hook: RemovableHandle | None = None

    def install(self) -> None:
        patches, original = self._patches, _BaseDataLoaderIter.__next__

        def next_batch(iterator: Any) -> Any:
            if patches.boundary.run(self._should_end, iterator):
                raise StopIteration
            return original(iterator)

        disguise(next_batch)
        patches.replace(_BaseDataLoaderIter, "__next__", next_batch)
        patches.observe(torch.autograd, "_engine_run_backward", self._before_backward)
        patches.on_undo(register_optimizer_step_post_hook(as_hook(self._on_update, patches.boundary)).remove)
        patches.on_undo(self._remove_hook)

    def cut_epochs(self) -> None:
        """End every epoch early from now on."""
        self._long_at = self.steps

    def _on_update(self, *_: object) -> None:
        self._updates += 1

    def _before_backward(self, _: list[Any], kwargs: dict[str, Any]) -> None:
        if not is_step(kwargs):
            return
        self._remove_hook()
        if not self.steps:
            self._clock, self._thread = Clock(), threading.get_ident()
        if self._long_at is None and self._cuts_epochs and self._is_long():
            self._long_at, self._clock = self.steps, Clock()
        if self._long_at is not None and self._cuts_epochs and self._is_over(self.steps - self._long_at):
            self._note(stopped=True)
            raise SystemExit(0)
        self.steps += 1

    def _is_long(self) -> bool:
        if has_ranks():
            return self.steps >= RANK_STEPS
        awaits_updates = self._updates < MIN_UPDATES and self.steps <= MIN_UPDATES * MAX_WINDOW
        return self.steps >= MIN_STEPS and self._clock.seconds > (MAX_SECONDS if awaits_updates else SECONDS)

    def _is_over(self, steps: int) -> bool:
        return steps >= RANK_LAST_STEPS if has_ranks() else steps >= LAST_STEPS and self._clock.seconds > LAST_SECONDS

    def _should_end(self, iterator: Any) -> bool:
        if threading.get_ident() != self._thread:
            return False
        self._remove_hook()
        given, epoch = iterator._num_yielded, self._epochs.get(iterator)
        if epoch is None or not given:  # A dataloader with persistent workers uses the same iterator again.
            epoch = self._epochs.set(iterator, _Epoch(Clock(), self.steps, self._updates))
        if self.steps > epoch.first_step:
            return self._should_end_epoch(epoch, given)
        return self._should_end_evaluation(epoch, given)

    def _should_end_epoch(self, epoch: _Epoch, given: int) -> bool:
        """An epoch ends only after an update, since half a window of accumulation may look like a fault."""
        has_updated, epoch.updates = self._updates > epoch.updates, self._updates
        epoch.batches_without_update = 0 if has_updated else epoch.batches_without_update + 1
        if self._long_at is None or given < BATCHES or 0 < epoch.batches_without_update < MAX_WINDOW:
            return False
        if not self._has_cut_epoch:
            self._has_cut_epoch = True
            self._note(epochs_cut_after=self.steps)
        return True

    def _should_end_evaluation(self, epoch: _Epoch, given: int) -> bool:
        """A pass that calls no trainable model is left whole, since it may compute the data's mean or a vocabulary."""
        if has_ranks():
            is_long = given >= RANK_EVALUATION_BATCHES
        else:
            limit = EVALUATION_SECONDS if self.steps else FIRST_EVALUATION_SECONDS
            is_long = given > 1 and epoch.clock.seconds > limit
        if is_long and epoch.calls_model:
            self._note(evaluation_cut=True)
            return True

        def on_call(module: nn.Module, _: object) -> None:
            epoch.calls_model = epoch.calls_model or any(each.requires_grad for each in module.parameters())

        if is_long:
            self._hook = nn.modules.module.register_module_forward_pre_hook(as_hook(on_call, self._patches.boundary))
        return False

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def is_step(backward_options: dict[str, Any]) -> bool:
    return bool(backward_options.get("accumulate_grad")) and not values.in_backward()


def limit(patches: Patches, last_step: int, finish: Callable[[], object], *, cuts_evaluations: bool) -> None:
    """Keep the copy for the experiments short, and `finish` it if its step is not found soon after `last_step`."""
    steps = 0

    def before_backward(_: list[Any], kwargs: dict[str, Any]) -> None:
        nonlocal steps
        steps += is_step(kwargs)
        if steps > last_step + LAST_STEPS:
            finish()

    if cuts_evaluations:
        ShortRun(patches, lambda **_: None, cuts_epochs=False).install()
    patches.observe(torch.autograd, "_engine_run_backward", before_backward)


def tell_watcher(**changes: Any) -> None:
    """Record a change to the watched copy. After any cut the run counts as stopped, so a crash gives no finding."""
    watcher = process.current()
    if watcher is None:
        return
    watcher.writer.figures(dataclasses.replace(watcher.writer.process.changes or CopyChanges(), **changes))
    if "epochs_cut_after" in changes:
        watcher.cut_short()
    if "stopped" in changes:
        watcher.refresh()  # A thread of the program may keep it from ever reaching its exit handlers.
    if "eager" not in changes:
        watcher.stop = SystemExit(0)


def start(encoded_settings: str) -> None:
    """Call this in a copy of the program, once it has imported torch. The watcher's patches lie on top of ours."""
    patches = Patches(ErrorBoundary("short run", process.note_error))
    eager.install(patches)
    patches.observe_function(torch, "compile", lambda *_: tell_watcher(eager=True))
    short_run = ShortRun(patches, tell_watcher, cuts_epochs=True)
    short_run.install()
    if folder := Settings.decode(encoded_settings).notes:
        saves_seen.install(patches, Path(folder), lambda: short_run.steps)
    process.start(encoded_settings)
