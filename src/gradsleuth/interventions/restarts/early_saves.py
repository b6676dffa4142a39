"""Bring a program's saves near, through its framework's own settings if it has one, and else by short epochs."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from gradsleuth.capture.core.patches import Leave, Patches

UPDATES = 2  # A framework that saves by steps does so after this many updates.
EPOCH_UPDATES = 4  # One that saves by epochs has epochs of this many.
EVALUATION_BATCHES = 4


def install(patches: Patches, on_framework: Callable[[], object]) -> None:
    """`on_framework` is called once a framework's setting has been changed."""

    def on_trainer_step(args: list[Any], _: dict[str, Any]) -> Leave:
        def leave(_: object) -> None:
            settings, state, control = args[1:4]
            if settings.save_strategy != "no":
                on_framework()
                control.should_save = control.should_save or state.global_step % UPDATES == 0

        return leave

    def on_fit(args: list[Any], _: dict[str, Any]) -> None:
        trainer, by_epochs = args[0], False
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "_every_n_train_steps", 0) or getattr(callback, "_train_time_interval", None):
                callback._every_n_train_steps, callback._train_time_interval = EPOCH_UPDATES, None
            elif getattr(callback, "_every_n_epochs", 0):
                callback._every_n_epochs = 1
            by_epochs = by_epochs or bool(getattr(callback, "_every_n_epochs", 0) or getattr(callback, "monitor", None))
        if by_epochs:
            trainer.limit_train_batches = EPOCH_UPDATES * trainer.accumulate_grad_batches
            trainer.val_check_interval, trainer.check_val_every_n_epoch = 1.0, 1
            trainer.limit_val_batches = trainer.limit_val_batches and EVALUATION_BATCHES
        on_framework()

    def patch_trainer(module: ModuleType) -> None:
        patches.observe(module.DefaultFlowCallback, "on_step_end", on_trainer_step)

    patches.once_imported("transformers.trainer_callback", patch_trainer)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.once_imported(
            f"{package}.trainer.trainer", lambda module: patches.observe(module.Trainer, "fit", on_fit)
        )
