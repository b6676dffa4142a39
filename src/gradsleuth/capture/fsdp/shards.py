"""Recognise the user's parameters under FSDP, which computes with other tensors than those that an optimizer holds.

FSDP1 lays a unit's parameters end to end in one flat tensor, and gives the layers views of it. The optimizer holds
the flat tensor or, with `use_orig_params=True`, this rank's slice of each parameter. FSDP2 gives the optimizer a
DTensor and the layer a gathered counterpart. Only this rank's data is ever read, so we start no collective.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor, nn

from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import internals, module_inspection, values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, argument
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.facts.subjects import Parameter, ParameterOrigin, Site

FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_PACKAGE = "torch.distributed.fsdp"
_FLAT = f"{_PACKAGE}._flat_param.FlatParamHandle"
_FSDP2 = f"{_PACKAGE}._fully_shard._fsdp_param.FSDPParam"


class Shards:
    def __init__(
        self, hooks: LoopHooks, instrumentation: Instrumentation, registry: ParameterRegistry, models: Models
    ) -> None:
        self._hooks, self._instrumentation, self._registry, self._models = hooks, instrumentation, registry, models

    def install(self, patches: Patches) -> None:
        patches.once_imported(_PACKAGE, lambda fsdp: self._patch_fsdp(patches, fsdp))

    def _patch_fsdp(self, patches: Patches, fsdp: ModuleType) -> None:
        """Unrecognised shards would mislead every rule, so capture ends if the program uses an FSDP that has changed.

        Merely importing such an FSDP does not end it, because frameworks import FSDP whether they shard or not.
        """
        if internals.missing_api("FSDP1"):
            if hasattr(fsdp, "FullyShardedDataParallel"):
                patches.observe(fsdp.FullyShardedDataParallel, "__init__", lambda *_: internals.require("FSDP1"))
        else:
            patches.observe(internals.find(_FLAT), "_use_unsharded_views", self._on_unsharded_views)
            patches.observe(nn.Module, "load_state_dict", self._on_load_state_dict)
        if internals.missing_api("FSDP2"):
            subclasses = fsdp.FSDPModule.__subclasses__  # `fully_shard` makes a subclass for each class it wraps.
            self._hooks.before_pass.append(lambda *_: internals.require("FSDP2") if subclasses() else None)
        else:
            patches.observe_return(internals.find(_FSDP2), "_init_sharded_param", self._after_shard)
            patches.observe(internals.find(_FSDP2), "to_unsharded", self._on_gather)

    def _on_unsharded_views(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        """An FSDP1 unit gives its layers views of its flat parameter when it is built, and before each use."""
        flat = args[0].flat_param
        unit = self._registry.track(flat)
        if not unit.members:
            with values.unobserved():
                self._track_members(flat, unit)
        if not self._instrumentation.active or argument(args, kwargs, 1, "as_params"):
            return None

        def leave(result: object) -> None:
            members = () if result is FAILED else filter(None, unit.members)
            for member, (name, layer, _) in zip(members, flat._param_infos, strict=False):
                view = layer._parameters.get(name, vars(layer).get(name))
                if isinstance(view, Tensor):
                    self._registry.alias(view, member)

        return leave

    def _track_members(self, flat: Any, unit: TrackedParameter) -> None:
        """Work out which of the user's parameters the flat parameter `flat` holds."""
        registry, site, whole = self._registry, user_site(), unit.parameter
        whole.sharded, whole.shape = True, tuple(flat._unpadded_unsharded_size)
        members = []
        for index, (name, layer, _) in enumerate(flat._param_infos):
            if flat._params is not None:
                member = registry.track(flat._params[index])
            else:
                original = layer._parameters.get(name)
                old = None if original is None else registry.track(original).parameter
                member = TrackedParameter(Parameter(next(registry.serials), declared=True, share=0.0), None)
                member.parameter.optimizers = whole.optimizers
                if old is not None:
                    self._carry_over(old, member.parameter, site, layer, name)
                whole.parts.append(member.parameter)
            member.parameter.sharded, member.parameter.shape = True, tuple(flat._shapes[index])
            self._models.note_sharded(layer, name, member)
            members.append(member)
        for name, layer, *_ in flat._shared_param_infos if whole.parts else ():
            if (original := layer._parameters.get(name)) is not None:
                registry.track(original).parameter.replaced_at = site
        in_order = iter(members)
        unit.members = [None if padding else next(in_order) for padding in flat._is_padding_mask]
        whole.declared = bool(whole.parts)
        if whole.parts:
            fresh = all(part.origin is ParameterOrigin.INITIALISED for part in whole.parts)
            whole.origin = ParameterOrigin.INITIALISED if fresh else ParameterOrigin.UNKNOWN
            whole.made_at, whole.attached_at = whole.parts[0].made_at, site

    def _on_load_state_dict(self, args: list[Any], _: dict[str, Any]) -> None:
        """FSDP's keys are not the names of its parameters, so every flattened parameter is assumed to be loaded."""
        for tensor in module_inspection.parameters(args[0]):
            if module_inspection.is_flattened(tensor):
                parameter = self._registry.track(tensor).parameter
                for each in (parameter, *parameter.parts):
                    each.origin = ParameterOrigin.LOADED

    def _after_shard(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        state, original = args[0], argument(args, kwargs, 1, "param")
        shard = self._registry.track(state.sharded_param)
        old, place = self._registry.track(original).parameter, state._module_info
        self._carry_over(old, shard.parameter, user_site(), place.module, place.param_name)
        self._note_shard(state, shard)

    def _on_gather(self, args: list[Any], _: dict[str, Any]) -> None:
        state = args[0]
        shard = self._registry.track(state.sharded_param)
        if self._registry.find(state._unsharded_param) is not shard:
            self._registry.alias(state._unsharded_param, shard)
            self._note_shard(state, shard)

    def _note_shard(self, state: Any, shard: TrackedParameter) -> None:
        shard.parameter.sharded = True
        self._models.note_sharded(state._module_info.module, state._module_info.param_name, shard)

    def _carry_over(self, old: Parameter, new: Parameter, site: Site | None, layer: nn.Module, name: str) -> None:
        """Copy the history of `old` to its replacement `new`, since to the user the two are one parameter."""
        new.origin, new.made_at, new.cast_at, new.frozen_at = old.origin, old.made_at, old.cast_at, old.frozen_at
        old.replaced_at = new.attached_at = site
        if old.optimizers and not old.name:
            old.name = f"{self._models.path_of(layer)}.{name}".lstrip(".")
