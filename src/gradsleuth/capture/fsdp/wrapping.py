"""Observe how FSDP1 wraps a model, or why it refuses to."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import sys
from typing import Any

import torch
from torch import nn

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import global_name, user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.fsdp.shards import FSDP1
from gradsleuth.capture.fsdp.survey import Survey
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.base import Fact
from gradsleuth.facts.fsdp import Wrapped, WrapRefused
from gradsleuth.facts.subjects import Site

_MIXED_FREEZING = ("uniform `requires_grad`", "has both parameters with requires_grad=True and False")
_MIXED_DTYPES = "Must flatten tensors with uniform dtype"


class Wrapping:
    def __init__(self, bus: EventBus, registry: ParameterRegistry, models: Models, boundary: ErrorBoundary) -> None:
        self._bus, self._registry, self._models, self._boundary = bus, registry, models, boundary
        self._in_call = False

    def install(self, patches: Patches) -> None:
        def patch(module: Any) -> None:
            unit = module.FullyShardedDataParallel
            enter = functools.partial(self._boundary.run, self._on_init, inspect.signature(unit.__init__))
            patches.observe(unit, "__init__", enter)

        patches.once_imported(FSDP1, patch)

    def _on_init(self, signature: inspect.Signature, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        """With a wrap policy, FSDP calls its own constructor for each unit. Only the program's call is observed."""
        given = dict(zip(signature.parameters, args, strict=False)) | kwargs
        model = given.get("module")
        if self._in_call or not isinstance(model, nn.Module):
            return None
        site, variable = user_site(), global_name(model) or ""
        with torch._C.DisableTorchFunction():
            survey = Survey(model, self._models.path_of(model))
        self._copy_sites(survey)
        self._in_call = True

        def leave(result: object) -> None:
            self._in_call = False
            fact = self._boundary.run(self._outcome, survey, given, site, variable, result is FAILED)
            if fact is not None:
                self._bus.publish(fact)

        return leave

    def _copy_sites(self, survey: Survey) -> None:
        """Copy each parameter's known lines to the survey. Then drop its tensors, which FSDP frees as it shards."""
        for weight, tensor in survey.tensors.items():
            if (tracked := self._registry.find(tensor)) is not None:
                known = tracked.parameter
                weight.made_at, weight.frozen_at, weight.cast_at = known.made_at, known.frozen_at, known.cast_at
                weight.attached_at = known.attached_at
        survey.tensors.clear()

    def _outcome(
        self, survey: Survey, given: dict[str, Any], site: Site | None, variable: str, failed: bool
    ) -> Fact | None:
        error = sys.exc_info()[1] if failed else None
        unit, policy = given["self"], given.get("auto_wrap_policy")
        keeps_originals = bool(given.get("use_orig_params"))
        message = " ".join(part for part in error.args if type(part) is str) if type(error) is ValueError else ""
        if failed and not any(text in message for text in (*_MIXED_FREEZING, _MIXED_DTYPES)):
            return None
        # These are read from the unit, because the constructor's arguments may be exhausted iterators.
        survey.leave_out([*unit._ignored_modules, *unit._ignored_params])
        if not failed and survey.is_simple:
            return Wrapped(site, None, variable, 1, keeps_originals)
        survey.note_units()
        survey.read_code()
        if not failed:
            ranks = 1 if unit.sharding_strategy.name == "NO_SHARD" else unit.world_size
            return Wrapped(site, survey.model, variable, ranks, keeps_originals)
        if policy is not None:
            with contextlib.redirect_stdout(io.StringIO()):  # The policy has already printed its output once.
                survey.apply_policy(policy)
            survey.choose_classes(getattr(given.get("mixed_precision"), "_module_classes_to_ignore", ()))
        return WrapRefused(site, survey.model, variable, _MIXED_DTYPES in message, keeps_originals)
