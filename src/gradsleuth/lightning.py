"""A callback for Lightning, under either of its package names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

from gradsleuth.api.callbacks import CallbackWatch
from gradsleuth.facts.findings import Finding

__all__ = ["GradsleuthCallback"]


def _bases() -> tuple[type, ...]:
    """Return the `Callback` class of each Lightning package that is imported. Each accepts only its own subclasses."""
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    return tuple(package.Callback for package in packages if package is not None)


@functools.cache
def _with_bases(kind: type, bases: tuple[type, ...]) -> type:
    """Return `kind`, or a subclass that also derives from the packages that were imported after this module."""
    missing = tuple(base for base in bases if not issubclass(kind, base))
    attributes = {"__module__": kind.__module__, "_declared": kind}
    return type(kind.__name__, (kind, *missing), attributes) if missing else kind


def _new_instance(kind: type[GradsleuthCallback]) -> GradsleuthCallback:
    return kind.__new__(kind)


class GradsleuthCallback(*_bases()):  # type: ignore[misc]
    """Watches `trainer.fit()`, and sends findings and health figures to the trainer's loggers.

    The arguments are those of `gradsleuth.watch()`. They have no effect under `gradsleuth run` or inside `watch()`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> GradsleuthCallback:
        declared: type = cls
        return object.__new__(_with_bases(declared, _bases()))

    def __init__(
        self,
        *,
        select: str | Iterable[str] = (),
        ignore: str | Iterable[str] = (),
        deep: bool = True,
        quiet: bool = False,
    ) -> None:
        self._watch = CallbackWatch(select, ignore, deep, quiet)
        self._logged = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # Lightning sets `log` and `log_dict` to methods of the LightningModule, which must not be copied.
        state = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return _new_instance, (vars(type(self)).get("_declared", type(self)),), state

    @property
    def findings(self) -> list[Finding]:
        """The findings so far of the latest training in this process."""
        return self._watch.findings

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # This comes before `configure_model`, `configure_optimizers` and the dataloaders.
            self._logged = 0
            self._watch.begin(functools.partial(_send, trainer), main=trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        interval = trainer.log_every_n_steps
        logged, self._logged = self._logged, trainer.global_step // interval if interval else 0
        self._watch.log(figures=self._logged != logged)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._watch.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._watch.end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """End the watch here too, since the tuner, and a fit with nothing left to do, never reach `on_train_end`."""
        self._watch.end()


def _send(trainer: Any, figures: dict[str, float], texts: dict[str, str]) -> None:
    # Lightning logs its own metrics at this step. `global_step` differs, as it counts the steps of every optimizer.
    step = max(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step), 0)
    for logger in trainer.loggers:
        logger.log_metrics(figures, step=step)
        for tag, text in texts.items():
            if hasattr(logger, "log_text"):  # Weights & Biases.
                logger.log_text(key=tag, columns=["finding"], data=[[text]], step=step)
            elif hasattr(getattr(logger, "experiment", None), "add_text"):  # TensorBoard.
                logger.experiment.add_text(tag, text, step)
