"""In the copy that `gradsleuth batch` starts: hurry to the first evaluation, write the batches, and end the process."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches, disguise
from gradsleuth.capture.preview.collector import PreviewCollector
from gradsleuth.facts.data.previews import PREVIEW_FILES, Preview
from gradsleuth.facts.findings import InternalError
from gradsleuth.facts.settings import Settings
from gradsleuth.interventions import eager
from gradsleuth.interventions.short_run import ShortRun

UNCUT_SECONDS = 3.0  # Epochs stay whole for this long, in which a small model may reach an evaluation by its step.


class PreviewRun:
    def __init__(self, settings: Settings, publish: Callable[[Preview], None]) -> None:
        self._publish = publish
        self.collector = PreviewCollector(settings.batches, settings.samples, publish)
        self.patches = Patches(ErrorBoundary("batch", self._note_error))
        self._cut_at: float | None = None
        self._first_steps: IdentityMap[object, int] = IdentityMap()

    def install(self) -> None:
        patches = self.patches
        eager.install(patches)
        eager.use_one_device(patches)
        ShortRun(patches, self._note_cut, cuts_epochs=False).install()
        original = _BaseDataLoaderIter.__next__

        def next_batch(iterator: Any) -> Any:
            if patches.boundary.run(self._should_end_epoch, iterator):
                raise StopIteration
            return original(iterator)

        disguise(next_batch)
        patches.replace(_BaseDataLoaderIter, "__next__", next_batch)
        patches.once_imported("transformers.trainer_callback", self._hurry_trainer)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patches.once_imported(f"{package}.strategies.strategy", self._hurry_lightning)
        self.collector.install(patches)

    def finish(self) -> None:
        self.patches.boundary.run(self.collector.calls.finish)

    def _should_end_epoch(self, iterator: Any) -> bool:
        calls, first_step = self.collector.calls, self._first_steps.get(iterator)
        if first_step is None or not iterator._num_yielded:  # Persistent workers keep their iterator.
            first_step = self._first_steps.set(iterator, calls.steps)
        if calls.wants_training or calls.steps == first_step:
            return False
        if self._cut_at is None:  # Ranks must all end at the same batch, and so cannot go by their clocks.
            self._cut_at = time.monotonic() + (0 if _world()[1] > 1 else UNCUT_SECONDS)
        if time.monotonic() < self._cut_at:
            return False
        self._note_cut()
        return True

    def _hurry_trainer(self, callbacks: ModuleType) -> None:
        """Make a Trainer that evaluates every so many steps, or after each epoch, do so now."""

        def after_step(args: list[Any], _: dict[str, Any]) -> None:
            _callback, options, _state, control = args[:4]
            if options.eval_strategy != "no" and not self.collector.calls.wants_training:
                control.should_evaluate = True

        self.patches.observe_return(callbacks.DefaultFlowCallback, "on_step_end", after_step)

    def _hurry_lightning(self, strategies: ModuleType) -> None:
        """Make Lightning validate now. It would not after an epoch that is shorter than its dataloader's length."""

        def after_backward(args: list[Any], _: dict[str, Any]) -> None:
            if not self.collector.calls.wants_training:
                trainer = args[0].lightning_module.trainer
                trainer.val_check_batch = trainer.check_val_every_n_epoch = 1

        self.patches.observe_return(strategies.Strategy, "backward", after_backward)

    def _note_cut(self, **_: object) -> None:
        preview = self.collector.preview
        if not preview.is_cut:
            preview.is_cut = True
            self._publish(preview)

    def _note_error(self, part: str, error: Exception) -> None:
        preview = self.collector.preview
        preview.error, preview.is_complete = InternalError.of(part, error), True
        self._publish(preview)


def _world() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def start(encoded_settings: str) -> None:
    """Call this in the copy of the program, once it has imported torch."""
    settings = Settings.decode(encoded_settings)
    rank = 0

    def publish(preview: Preview) -> None:
        nonlocal rank  # The process group may be gone by the last call.
        rank, preview.ranks = max((rank, preview.ranks), _world())
        if rank:
            return
        path = Path(settings.folder or "") / PREVIEW_FILES.replace("*", str(os.getpid()))
        path.with_suffix(".new").write_text(json.dumps(dataclasses.asdict(preview)), encoding="ascii")
        path.with_suffix(".new").replace(path)
        if preview.is_complete:
            os._exit(0)  # No `finally` block or exit handler of the program gets to save anything.

    run = PreviewRun(settings, publish)
    run.install()
    atexit.register(run.finish)
