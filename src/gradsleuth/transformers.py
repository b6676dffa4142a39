"""A callback for the Hugging Face Trainer."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from transformers import Trainer, TrainerCallback

from gradsleuth.api.callbacks import CallbackWatch
from gradsleuth.capture.core.frames import hide_our_frames
from gradsleuth.capture.core.patches import disguise
from gradsleuth.facts.findings import Finding

__all__ = ["GradsleuthCallback"]


class GradsleuthCallback(TrainerCallback):  # type: ignore[misc]
    """Watches `trainer.train()`, and sends findings and health figures to the loggers in `report_to`.

    The arguments are those of `gradsleuth.watch()`. They have no effect under `gradsleuth run` or inside `watch()`.
    """

    def __init__(
        self,
        *,
        select: str | Iterable[str] = (),
        ignore: str | Iterable[str] = (),
        deep: bool = True,
        quiet: bool = False,
    ) -> None:
        self._watch = CallbackWatch(select, ignore, deep, quiet)
        _wrap_train()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _wrap_train()

    @property
    def findings(self) -> list[Finding]:
        """The findings so far of the latest training in this process."""
        return self._watch.findings

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.log(figures=control.should_log)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if "train_runtime" in (logs or ()):  # This is the final summary. By `on_train_end` the loggers are closed.
            self._watch.end()


def _send(trainer: Any, figures: dict[str, float], texts: dict[str, str]) -> None:
    """Call the loggers directly. `Trainer.log` would also print the entries, and keep them in each checkpoint."""
    for callback in trainer.callback_handler.callbacks:
        if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
            callback.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=figures | texts)


@functools.cache
def _wrap_train() -> None:
    """Wrap `Trainer.train`, since no callback is called on an exception, or before the optimizer is built."""
    original = Trainer.train

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        watches = [each._watch for each in self.callback_handler.callbacks if isinstance(each, GradsleuthCallback)]
        for watch in watches:
            watch.begin(functools.partial(_send, self), main=self.is_world_process_zero())
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            for watch in reversed(watches):
                watch.end(error)
            raise
        for watch in reversed(watches):
            watch.end()
        return result

    disguise(train)
    Trainer.train = functools.update_wrapper(train, original)
