"""Learn where each parameter was made, which model it belongs to, and what the user calls it."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.frames import global_name, is_within, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Leave, Patches, as_hook
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.facts.subjects import Parameter, ParameterOrigin, Site
from gradsleuth.facts.tape import LayerCall

MAX_MODELS = 32  # The train/eval mode of at most this many models is read on every step.
LOADER_FRAMES = 12  # A library's function that loads a checkpoint is within this many frames of our hook.
MAX_FROZEN = 128  # At most this many frozen parameters are checked on every step for being unfrozen.


@dataclass(eq=False)
class _Layer:
    parents: list[weakref.ref[nn.Module]] = field(default_factory=list)
    """The first of these that still holds the module is its parent, and so a slice of a Sequential is not."""
    name: str = ""
    label: str = ""
    attached_at: Site | None = None
    scanned: int = -1
    """The value of `Models.changes` when the module was last named."""
    sharded: dict[str, TrackedParameter] = field(default_factory=dict)
    """Its parameters that FSDP manages, by name, whichever tensors stand in their places at the moment."""


class Models:
    """Keeps the tree of modules, and fills in each parameter's name, layer and history."""

    def __init__(self, registry: ParameterRegistry) -> None:
        self.forward_depth = 0
        self._registry = registry
        self._layers: IdentityMap[nn.Module, _Layer] = IdentityMap()
        self._tops: IdentityMap[nn.Module, int] = IdentityMap()
        self.changes = 0
        """Counts the parameters and layers that have been attached to any module."""
        self.moved_at: Site | None = None
        """The line that last moved a module's parameters to another device."""
        self._frozen: list[TrackedParameter] = []
        self._parameter_sites: set[Site | None] = set()
        self._class_counts: Counter[str] = Counter()

    def install(self, patches: Patches) -> None:
        for hooks, hook in (
            (module_hooks._global_parameter_registration_hooks, self._on_parameter_registered),
            (module_hooks._global_module_registration_hooks, self._on_layer_registered),
        ):
            patches.add_hook(hooks, as_hook(hook, patches.boundary))
        patches.observe(nn.Module, "_apply", self._on_apply)

    def note_sharded(self, module: nn.Module, name: str, tracked: TrackedParameter) -> None:
        """Record that FSDP now manages this parameter of a module."""
        sharded = self._layer(module).sharded
        self.changes += sharded.get(name) is not tracked
        sharded[name], tracked.owner = tracked, weakref.ref(module)

    def name_of(self, module: nn.Module) -> str:
        layer = self._layers.get(module)
        return layer.name if layer is not None and layer.name else type(module).__name__

    def layer_call(self, module: nn.Module, within: LayerCall | None) -> LayerCall:
        layer = self._layers.get(module) or _Layer()
        kinds = type(module).__mro__
        kind = next((k for k in kinds if k.__module__.startswith("torch.nn.") and k is not nn.Module), kinds[0])
        batch_first = vars(module).get("batch_first")
        return LayerCall(
            self.name_of(module),
            kind.__name__,
            kind.__module__.startswith("torch.nn."),
            module_inspection.is_training(module),
            layer.attached_at,
            within is None or any(link() is not None for link in layer.parents),
            batch_first if isinstance(batch_first, bool) else None,
            within,
        )

    def ancestors(self, module: nn.Module) -> list[nn.Module]:
        """Return the modules that contain this module, nearest first."""
        found: list[nn.Module] = []
        while True:
            parents = (parent for link in self._layer(module).parents if (parent := link()) is not None)
            parent = next((p for p in parents if any(child is module for child in p._modules.values())), None)
            if parent is None or any(parent is each for each in found):
                return found
            found.append(module := parent)

    def path_of(self, module: nn.Module) -> str:
        """Return the module's dotted name within the model that it is part of."""
        links = itertools.pairwise(reversed([module, *self.ancestors(module)]))
        names = [next(name for name, each in outer._modules.items() if each is inner) for outer, inner in links]
        return module_inspection.join(names)

    def first_parameter(self, module: nn.Module) -> Parameter | None:
        first = next(module_inspection.named_parameters(module), None)
        return None if first is None else self._registry.track(first[1]).parameter

    def modes(self) -> tuple[bool, ...]:
        return tuple([module_inspection.is_training(top) for top, _ in self._tops.items()])

    def layout(self) -> tuple[int, int]:
        """Return how many lines have made parameters, and how many frozen parameters have been unfrozen."""
        if not self._frozen:
            return len(self._parameter_sites), 0
        with torch._C.DisableTorchFunction():
            tensors = [tracked.get() for tracked in self._frozen]
            return len(self._parameter_sites), sum([tensor is not None and tensor.requires_grad for tensor in tensors])

    def note_called(self, module: nn.Module) -> None:
        """Name the parameters of the model that `module` is part of, unless their names are up to date."""
        layer = self._layers.get(module)
        if layer is None or layer.scanned != self.changes:
            self._scan(self._top(module))

    def describe(self, group: Iterable[TrackedParameter]) -> None:
        """Bring the name, shape, dtype and mode of each parameter up to date."""
        for tracked in group:
            tensor, parameter = tracked.get(), tracked.parameter
            if tensor is None or nn.parameter.is_lazy(tensor):
                continue
            if tracked.owner is not None and (owner := tracked.owner()) is not None:
                self.note_called(owner)
                parameter.training = module_inspection.is_training(owner)
            if not (parameter.shape and module_inspection.is_flattened(tensor)):
                parameter.shape = () if tensor.is_nested else tuple(tensor.shape)
            parameter.dtype = str(values.shard(tensor).dtype).removeprefix("torch.")
            parameter.sharded = module_inspection.is_sharded(tensor)
            if parameter.sharded:
                # The smallest share is kept, because FSDP1 gathers the whole parameter for a while.
                parameter.share = min(values.shard(tensor).numel() / (math.prod(parameter.shape) or 1), parameter.share)
            for part in filter(None, tracked.members):
                layer = part.owner() if part.owner is not None else None
                part.parameter.training = layer is not None and module_inspection.is_training(layer)
            parameter.ineffective_freeze = parameter.ineffective_freeze or module_inspection.freeze_lookalike(tensor)
            if not parameter.name:
                parameter.name = global_name(tensor) or f"tensor{list(parameter.shape)}"

    def note_frozen_siblings(self, group: Iterable[TrackedParameter]) -> None:
        """Remember which parameters are frozen in the models of `group`, from which an optimizer is being built."""
        owners = (tracked.owner() for tracked in group if tracked.owner is not None)
        tops = {id(top): top for top in (self._top(owner) for owner in owners if owner is not None)}
        tensors = (tensor for top in tops.values() for tensor in module_inspection.parameters(top))
        frozen = [self._registry.track(tensor) for tensor in tensors if not tensor.requires_grad]
        for tracked in frozen:
            tracked.parameter.frozen_when_optimizer_built = True
        if frozen:  # Whole layers are unfrozen at once, so an even sample of the parameters is enough.
            self._frozen = frozen[:: -(-len(frozen) // MAX_FROZEN)]

    def _on_parameter_registered(self, module: nn.Module, name: str, tensor: Any) -> None:
        known = None if tensor is None else self._registry.find(tensor)
        if known is not None and known.parameter.sharded and known.owner is not None:
            return  # FSDP registers its parameters again after every use.
        self.changes += 1
        old = module._parameters.get(name)
        if tensor is None or tensor is old:
            return
        site = user_site()
        self._parameter_sites.add(site)
        tracked = self._registry.track(tensor)
        if known is None:
            tracked.owner = weakref.ref(module)
            tracked.parameter.made_at = site
            tracked.parameter.made_in_forward = self.forward_depth > 0
            # Code that loads pretrained weights builds on the meta device, or assigns over a placeholder.
            with torch._C.DisableTorchFunction():
                # transformers also assigns the parameters that a checkpoint lacks, and then initialises them.
                if not tensor.is_meta and (old is None or (old.is_meta and is_within("missing_keys", LOADER_FRAMES))):
                    tracked.parameter.origin = ParameterOrigin.INITIALISED
                tracked.parameter.laid_out_at = None if _is_contiguous(tensor) else site
        if old is not None:
            self._note_replacement([old], [tensor], site)
            if known is None and module_inspection.is_sharded(tensor) and not module_inspection.is_sharded(old):
                before = self._registry.track(old).parameter
                tracked.parameter.origin, tracked.parameter.made_at = before.origin, before.made_at

    def _on_layer_registered(self, module: nn.Module, name: str, child: object) -> None:
        self.changes += 1
        old = module._modules.get(name)
        if not isinstance(child, nn.Module) or child is old:
            return
        self._add_parent(module, child)
        self._layer(child).attached_at = self._layer(child).attached_at or user_site()
        if isinstance(old, nn.Module):
            self._note_replacement(module_inspection.parameters(old), module_inspection.parameters(child), user_site())

    def _on_apply(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        module = args[0]
        with torch._C.DisableTorchFunction():
            dtypes = {name: tensor.dtype for name, tensor in module._parameters.items() if tensor is not None}
            contiguous = {name for name in dtypes if _is_contiguous(module._parameters[name])}
            device = _device(module)

        def leave(_: object) -> None:
            with torch._C.DisableTorchFunction():
                if _device(module) != device:
                    self.moved_at = user_site()
                for name, tensor in module._parameters.items():
                    if tensor is not None and tensor.dtype != dtypes.get(name):
                        self._registry.track(tensor).parameter.cast_at = user_site()
                    if tensor is not None and name in contiguous and not _is_contiguous(tensor):
                        self._registry.track(tensor).parameter.laid_out_at = user_site()

        return leave if dtypes else None

    def _note_replacement(self, old: list[Tensor], new: list[Tensor], site: Site | None) -> None:
        kept = {id(tensor) for tensor in old} & {id(tensor) for tensor in new}
        for tensor in old:
            if id(tensor) not in kept:
                self._registry.track(tensor).parameter.replaced_at = site
        for tensor in new:
            if id(tensor) not in kept:
                self._registry.track(tensor).parameter.attached_at = site

    def _layer(self, module: nn.Module) -> _Layer:
        return self._layers.get(module) or self._layers.set(module, _Layer())

    def _add_parent(self, parent: nn.Module, child: nn.Module) -> None:
        layer = self._layer(child)
        if not any(link() is parent for link in layer.parents):
            layer.parents = [*(link for link in layer.parents if link() is not None), weakref.ref(parent)]

    def _top(self, module: nn.Module) -> nn.Module:
        return (self.ancestors(module) or [module])[-1]

    def _is_in_another_model(self, layer: nn.Module, top: nn.Module) -> bool:
        """Return whether the layer has already been named as part of another model than `top`."""
        known = self._layer(layer)
        return len(known.parents) > 1 and bool(known.name) and self._top(layer) is not top

    def _label(self, top: nn.Module) -> str:
        """Return the name of the model's variable, or else of its class, numbered from the second such model on."""
        layer, kind = self._layer(top), type(module_inspection.unwrapped(top)).__name__
        layer.label = layer.label or global_name(top) or ""
        if not layer.label:
            self._class_counts[kind] += 1
            layer.label = kind if self._class_counts[kind] == 1 else f"{kind}#{self._class_counts[kind]}"
        return layer.label

    def _scan(self, top: nn.Module) -> None:
        """Name every layer and parameter of the model `top`."""
        layers = list(module_inspection.tree(top, unregistered=True))
        has_parameters = any(layer._parameters for _, layer in layers)
        for _, layer in layers[1:]:
            self._tops.pop(layer)
        model = self._tops.get(top)
        if model is None and has_parameters:
            model = next(self._registry.serials)
            if len(self._tops) < MAX_MODELS:
                self._tops.set(top, model)
        label = self._label(top)
        # With only one model, "encoder.weight" needs no prefix, but "0.weight" and "weight" always do.
        bare = next(filter(None, (module_inspection.join([*path]) for path, _ in layers)), "0").isdigit()
        prefix = [label] if bare or len(self._tops) > 1 else []
        registered = {id(layer) for _, layer in module_inspection.tree(top)}
        shared = {id(layer) for _, layer in layers if id(layer) in registered and self._is_in_another_model(layer, top)}
        layers = [(path, layer) for path, layer in layers if id(layer) not in shared]
        lookalikes: dict[tuple[str, ...], str] = {}
        for path, module in layers:
            known = self._layer(module)
            known.scanned = self.changes
            known.name = module_inspection.join([*prefix, *path]) or label
            lookalikes[path] = module_inspection.freeze_lookalike(module) or lookalikes.get(path[:-1], "")
            for child in module._modules.values():
                if child is not None:
                    self._add_parent(module, child)
        found = [(path, module, *entry) for path, module in layers for entry in self._tensors(module)]
        named = set()
        for path, module, name, tracked, plain in sorted(found, key=lambda entry: entry[-1]):
            parameter = tracked.parameter
            if tracked in named or (plain and tracked.owner is not None and not parameter.unregistered):
                continue
            named.add(tracked)
            tracked.owner = weakref.ref(module)
            parameter.name, parameter.layer = module_inspection.join([*prefix, *path, name]), self._layer(module).name
            parameter.model, parameter.ineffective_freeze = model, lookalikes[path]
            parameter.unregistered = plain or id(module) not in registered
            if plain:
                parameter.made_at = module_inspection.assignment(module, name.partition("[")[0]) or parameter.made_at
        for flat in (tracked.parameter for tracked in named if tracked.parameter.parts):
            flat.name = flat.parts[0].name if len(flat.parts) == 1 else f"FSDP({flat.layer})"

    def _tensors(self, module: nn.Module) -> list[tuple[str, TrackedParameter, bool]]:
        """Return what `module_inspection.tensors` does, with FSDP's stand-ins replaced by the user's parameters."""
        sharded = self._layer(module).sharded
        found = [(name, tracked, False) for name, tracked in sharded.items()]
        for name, tensor, plain in module_inspection.tensors(module):
            if name not in sharded or module_inspection.is_sharded(tensor):  # `to_empty` and the like make new shards.
                found.append((name, self._registry.track(tensor), plain))
        return found


def _is_contiguous(tensor: Tensor) -> bool:
    return not values.has_plain_storage(tensor) or (tensor.is_contiguous() and not tensor.storage_offset())


def _device(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in module._parameters.values() if tensor is not None), None)
