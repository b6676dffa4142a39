"""Cut the first copy short by the clock, as `check` does, and every later one at the very same steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches, as_hook
from gradsleuth.capture.core.values import has_ranks
from gradsleuth.facts.comparison import SCHEDULE_NOTES, CopySchedule
from gradsleuth.facts.settings import Settings
from gradsleuth.interventions import eager, short_run
from gradsleuth.interventions.short_run import ShortRun
from gradsleuth.interventions.versions.draws import SeededDraws
from gradsleuth.record import notes
from gradsleuth.watcher import process


class ScheduledRun(ShortRun):
    def __init__(self, patches: Patches, folder: Path) -> None:
        super().__init__(patches, short_run.tell_watcher, cuts_epochs=True)
        self._folder, self._plan = folder, notes.read(folder / notes.PLAN_FILE, CopySchedule)
        self._leads = self._plan.stop_at is None
        self._own = dataclasses.replace(self._plan, evaluations={})
        self._draws = SeededDraws(self._plan.draws)
        self._evaluation = ""
        self._has_evaluated, self._called_at = False, -1

    def install(self) -> None:
        super().install()
        self._draws.install(self._patches)
        if self._leads:
            hook = as_hook(self._on_call, self._patches.boundary)
            self._patches.on_undo(nn.modules.module.register_module_forward_pre_hook(hook).remove)

    def _on_call(self, *_: object) -> None:
        """A module that is called without gradients on every step is a teacher, and not evaluated."""
        if not torch.is_grad_enabled():
            self._has_evaluated |= self.steps > max(self._called_at + 1, 1)
            self._called_at = self.steps

    def _before_backward(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if not short_run.is_step(kwargs):
            return
        if not self.steps:
            self._save(draws=self._draws.draws)
        if self.steps == self._plan.stop_at:
            self._note(stopped=True)
            raise SystemExit(0)
        super()._before_backward(args, kwargs)
        self._draws.step_ends()

    def _is_long(self) -> bool:
        if is_long := super()._is_long() if self._leads else self.steps == self._plan.short_epochs_from:
            self._save(short_epochs_from=self.steps)
        return is_long

    def _is_over(self, steps: int) -> bool:
        awaits = not self._has_evaluated and not has_ranks() and self._clock.seconds < self._plan.wait
        if is_over := self._leads and not awaits and super()._is_over(steps):
            self._save(stop_at=self.steps)
        return is_over

    def _should_end(self, iterator: Any) -> bool:
        sampler = iterator._index_sampler
        source = getattr(getattr(sampler, "sampler", sampler), "data_source", None)
        self._evaluation = f"{self.steps} {len(source) if isinstance(source, Sized) else 0}"
        return super()._should_end(iterator)

    def _should_end_evaluation(self, epoch: Any, given: int) -> bool:
        """A later copy goes by the clock only on a dataset that the first one did not evaluate."""
        if self._evaluation in self._plan.evaluations:
            ends = given == self._plan.evaluations[self._evaluation]
        else:
            ends = super()._should_end_evaluation(epoch, given)
        if ends or (given == 1 and self._evaluation not in self._own.evaluations):
            self._own.evaluations[self._evaluation] = given if ends else None
            self._save()
        return ends

    def _save(self, **changes: Any) -> None:
        self._own = dataclasses.replace(self._own, **changes)
        notes.write(notes.own_file(self._folder, SCHEDULE_NOTES), self._own)


def start(encoded_settings: str) -> None:
    """Call this in a copy of the program, once it has imported torch. The watcher's patches lie on top of ours."""
    patches = Patches(ErrorBoundary("short run", process.note_error))
    eager.install(patches)
    ScheduledRun(patches, Path(Settings.decode(encoded_settings).notes or "")).install()
    process.start(encoded_settings)
