"""The checks that users call as functions. Their modules load on first use, because they import torch."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from gradsleuth.api.fsdp_plan import FsdpPlan
from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.rules import reporting

if TYPE_CHECKING:
    import torch


def check_gradients(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> list[Finding]:
    """Compare the gradients of `model`'s parameters with finite differences of the loss.

    The model, its gradients and the random generators are left as they were.

    Args:
        model: The module whose trainable parameters are checked.
        loss: Runs the forward pass and returns the scalar loss, as `lambda: loss_fn(model(x), y)` does.

    Returns:
        An empty list if they agree. A difference that may be intended, or an inconclusive check, gives a note.

    Raises:
        TypeError: If an argument, or the result of `loss`, is of the wrong kind.
        ValueError: If the loss is not a scalar, or the model has nothing to train.
    """
    if notes := _unsupported("gradient/finite-differences"):
        return notes
    from gradsleuth.api import gradients

    return gradients.check(model, loss)


def check_overfit(
    model: torch.nn.Module, loss: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer, *, steps: int = 300
) -> list[Finding]:
    """Train on one small batch, and say why if the model cannot fit it.

    The model, its gradients, the optimizer and the random generators are left as they were.

    Args:
        model: The module to train.
        loss: Runs the forward pass on the batch and returns the scalar loss.
        optimizer: The optimizer of the real training.
        steps: The most optimizer steps to take at one learning rate.

    Returns:
        An empty list if the batch is fitted. Otherwise the causes, or what was measured.

    Raises:
        TypeError: If an argument, or the result of `loss`, is of the wrong kind.
        ValueError: If the loss is not a scalar, the model has nothing to train, or `steps` is below 1.
    """
    if notes := _unsupported("model/cannot-overfit"):
        return notes
    from gradsleuth.api import overfit

    return overfit.check(model, loss, optimizer, steps)


def fsdp_plan(
    model: torch.nn.Module,
    policy: object = None,
    *,
    ignored_states: Iterable[torch.nn.Module | torch.nn.Parameter] = (),
) -> FsdpPlan:
    """Choose units for `FullyShardedDataParallel` that separate frozen from trainable parameters, and unlike dtypes.

    Call it after freezing and before wrapping. It needs no process group, and leaves the model as it was.

    Args:
        model: The module that will be passed to FSDP.
        policy: Your own `auto_wrap_policy`, whose units are kept. Without one, each repeated block is a unit.
        ignored_states: What will be passed to FSDP under that name, or as `ignored_modules`.

    Returns:
        The plan. Print it to read it.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If the model has no parameters to shard, has lazy ones, or is sharded already.
    """
    importlib.import_module("torch")
    from gradsleuth.api import fsdp_planner

    return fsdp_planner.plan(model, policy, ignored_states)


def _unsupported(rule: str) -> list[Finding]:
    """Return a note if this release of PyTorch lacks something that the checks need."""
    importlib.import_module("torch")  # This comes first, because under `gradsleuth run` it imports the watcher.
    from gradsleuth.capture.core import frames, internals

    reason = internals.missing_api("capture") or internals.missing_api("checks")
    if not reason:
        return []
    message, fix = f"this could not be checked: {reason}", "use a release of PyTorch that gradsleuth is tested on"
    site = frames.user_site()
    return [reporting.finding(rule, Severity.NOTE, message, at=site, fix=fix, evidence={"checked": False})]
