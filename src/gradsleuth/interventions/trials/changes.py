"""The changes that the trials make, one at a time, each with the line that sets what it changes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradsleuth.analysis.code import definitions, frameworks, hints
from gradsleuth.capture.core import frames, internals
from gradsleuth.capture.core.patches import Patches, argument
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions.origins import Origins
from gradsleuth.interventions.trials.training import Trials, Variation

QUICK_RATIO = 1e-2  # Models learn quickly where a first update is about this share of the weights, as with Adam's 1e-3.
MAX_DECADES = 6  # The rate is changed by at most this many powers of ten.
FAR_DECADES = 2  # A rate is far off if it is this many powers of ten from a quick one.
# Beyond each of these limits, a setting is outside what recipes use.
MIN_TUNING_RATE, MIN_PREFERENCE_RATE = 1e-5, 5e-7  # Adam has these in fine-tuning, and in DPO.
MAX_COUPLED_DECAY = 0.01  # Decay that is added to the gradient is 1e-5 to 1e-3 in recipes.
MAX_SHRINKAGE = 3e-3  # Decoupled decay takes its product with the rate off the weights in each update.
MIN_CLIP = 0.05
MAX_DROPOUT = 0.7
MAX_SCALE = 10.0  # Inputs and first outputs are of about size 1. These are this many times larger,
MIN_INPUT_SCALE, MIN_OUTPUT_SCALE = 0.02, 1e-3  # or smaller than these.
MAX_WIDENED_BYTES = 256 << 20  # More 16-bit weights than this are left as they are, since they would double.
MAX_FILES = 64  # A setting is looked for in this many of the user's files.

_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class SettingChange:
    name: str
    """What the trial has, such as "no weight decay"."""
    variation: Variation
    cause: str
    """What holds the model back if this trial learns."""
    fix: str
    at: Site | None
    used_at: Site | None
    is_unusual: bool
    """The program's own setting is outside what recipes use."""


def proposed(trials: Trials, origins: Origins) -> list[SettingChange]:
    """Return the changes that apply. The rate comes last, since another rate can make up for most other faults."""
    seen = _FirstPass(trials, origins)
    others = [*_inputs(trials, seen), *_outputs(trials, seen, origins), *_decay(trials), *_clipping(trials)]
    return [*others, *_dropout(seen), *_precision(trials), *_rates(trials)]


class _FirstPass(TorchFunctionMode):
    """Measures the inputs, the outputs and the dropout of one pass at the first weights."""

    def __init__(self, trials: Trials, origins: Origins) -> None:
        super().__init__()
        self.dropouts: list[tuple[float, Site | None]] = []
        self.inputs: Tensor | None = None
        self.first_layer: nn.Module | None = None
        self.output_size = 0.0
        self._built_at: list[Site | None] = []

        def enter(module: nn.Module, args: Sequence[Any]) -> None:
            self._built_at = [origins.site_of(module)] if isinstance(module, internals.DROPOUTS) else []
            if self.first_layer is None and next(module.parameters(recurse=False), None) is not None:
                self.first_layer, given = module, args[0] if args else None
                is_data = isinstance(given, Tensor) and given.is_floating_point() and not given.requires_grad
                self.inputs = given if is_data and "Norm" not in type(module).__name__ else None

        def leave(module: nn.Module, _: object, output: object) -> None:
            self._built_at = []
            if module is trials.last_layer and isinstance(output, Tensor):
                self.output_size = _size(output)

        trials.restore()
        hooks = nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave), self:
            trials.step.loss(trials.batches.training[0])

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if share := _dropped(function, args, kwargs or {}):
            self.dropouts.append((share, self._built_at[0] if self._built_at else frames.user_site()))
        return function(*args, **(kwargs or {}))


class _NoDropout(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if _dropped(function, args, kwargs or {}) else function(*args, **(kwargs or {}))


def _dropped(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    is_dropout = "dropout" in getattr(function, "__name__", "") and args and kwargs.get("training", True)
    return float(argument(list(args), kwargs, 1, "p") or 0) if is_dropout else 0.0


def _size(tensor: Tensor) -> float:
    return float(tensor.detach().abs().double().square().mean().sqrt())


def _defined(site: Site | None, names: str, *values: float) -> Site | None:
    return definitions.of_setting(site, names, values, project_files(site))


def project_files(site: Site | None) -> list[str]:
    """Return the file of a line, and the user's modules that have been imported from the script's folder."""
    files = [str(getattr(each, "__dict__", {}).get("__file__")) for each in list(sys.modules.values())]
    folder = os.path.dirname(os.path.abspath(getattr(sys.modules["__main__"], "__file__", "cell"))) + os.sep
    near = (each for each in files if each.endswith(".py") and os.path.abspath(each).startswith(folder))
    own = [each for each in near if frames.authors[each] is frames.Author.USER][:MAX_FILES]
    return [*dict.fromkeys([site.file, *own] if site is not None else own)]


def _rates(trials: Trials) -> Iterator[SettingChange]:
    """Yield a higher and a lower rate. One that is far off is changed to a quick one and to its two neighbours."""
    seen, ratio = max(trials.optimizers, key=lambda each: each.peak), trials.update_ratio()
    decades = round(math.log10(QUICK_RATIO / ratio)) if ratio else MAX_DECADES - 1
    decades = max(1 - MAX_DECADES, min(decades, MAX_DECADES - 1))
    groups, kind = seen.optimizer.param_groups, type(seen.optimizer).__name__
    rates = max(float(group.get("max_lr") or 0) for group in groups), seen.peak, seen.built_rate
    at = _defined(seen.built_at, "(max_|base_|peak_)?(lr|learning_rate)", *rates)
    ranks_pairs = any(each.name.startswith("log_sigmoid") for each in trials.subject.baseline.operators)
    is_for_tuning = "eps" in groups[0] and seen.peak >= (MIN_PREFERENCE_RATE if ranks_pairs else MIN_TUNING_RATE)
    is_far = abs(decades) >= FAR_DECADES and not (decades > 0 and is_for_tuning)
    for power in sorted({decades - 1, decades, decades + 1, *((-1, 1) if abs(decades) < 2 else ())} - {0}, key=abs):
        rate = seen.peak * 10.0**power
        yield SettingChange(
            f"a learning rate of {rate:.3g}",
            Variation(rate_factor=10.0**power),
            f"{kind}'s learning rate of {seen.peak:.3g} is {'far ' * is_far}too {'low' if power > 0 else 'high'}",
            f"{'raise' if power > 0 else 'lower'} the learning rate to about {rate:.3g}",
            at,
            seen.built_at,
            is_far,
        )


def _decay(trials: Trials) -> Iterator[SettingChange]:
    pairs = [(group, seen) for seen in trials.optimizers for group in seen.optimizer.param_groups]
    group, seen = max(pairs, key=lambda pair: float(pair[0].get("weight_decay") or 0))
    if not (decay := float(group.get("weight_decay") or 0)):
        return
    at, kind = _defined(seen.built_at, "weight_decay|wd", decay), type(seen.optimizer).__name__

    @contextlib.contextmanager
    def setting(key: str, value: object) -> Iterator[None]:
        for each in trials.groups:
            each.update({key: value} if key in each else {})
        yield

    can_decouple = group.get("decoupled_weight_decay") is False
    is_coupled = can_decouple or isinstance(seen.optimizer, torch.optim.SGD | torch.optim.RMSprop | torch.optim.Adagrad)
    is_unusual = decay * seen.peak > MAX_SHRINKAGE or (is_coupled and decay > MAX_COUPLED_DECAY)
    if can_decouple:
        yield SettingChange(
            "the same weight decay decoupled",
            Variation(applied=functools.partial(setting, "decoupled_weight_decay", True)),
            f"{kind} adds its weight decay of {decay:.3g} to the gradient, where it outweighs the loss",
            f"use {'AdamW' if kind == 'Adam' else 'decoupled_weight_decay=True'}, or a far smaller weight decay",
            at,
            seen.built_at,
            is_unusual,
        )
    variation = Variation(applied=functools.partial(setting, "weight_decay", 0.0))
    cause, fix = f"{kind}'s weight decay of {decay:.3g} is too strong", "lower the weight decay"
    yield SettingChange("no weight decay", variation, cause, fix, at, seen.built_at, is_unusual)


def _clipping(trials: Trials) -> Iterator[SettingChange]:
    if (clip := trials.clip) is not None:
        at = _defined(clip.site, r"max_(grad_)?norm|clip_value|gradient_clip_val", clip.limit)
        cause = f"clipping the gradients to {clip.limit:.3g} leaves too little of them"
        fix = "raise the limit; a norm of 1 is usual"
        yield SettingChange("no clipping", Variation(clips=False), cause, fix, at, clip.site, clip.limit < MIN_CLIP)


def _dropout(seen: _FirstPass) -> Iterator[SettingChange]:
    if seen.dropouts:
        share, site = max(seen.dropouts, key=lambda each: each[0])
        cause = f"dropout of {share:.3g} leaves too little of the signal"
        fix = "lower it; p is the share that is dropped, not the share that is kept"
        at = _defined(site, r"p|\w*drop\w*", share)
        yield SettingChange("no dropout", Variation(applied=_NoDropout), cause, fix, at, site, share > MAX_DROPOUT)


def _inputs(trials: Trials, seen: _FirstPass) -> Iterator[SettingChange]:
    """Yield the standardised inputs of the first layer, if any of their features is far from standard."""
    if seen.inputs is None or (layer := seen.first_layer) is None or seen.inputs.ndim < 2:
        return
    features = 1 if hasattr(layer, "in_channels") and seen.inputs.ndim > 2 else seen.inputs.ndim - 1
    others = [axis for axis in range(seen.inputs.ndim) if axis != features]
    spread, mean = torch.std_mean(seen.inputs.float(), others, correction=0, keepdim=True)
    size, typical = float(torch.hypot(mean, spread).max()), float(spread.max())
    if not typical or (size < MAX_SCALE * min(typical, 1) and typical > MIN_INPUT_SCALE):
        return
    spread = torch.where(spread > 0, spread, typical)

    def standardise(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return ((args[0] - mean) / spread).to(args[0].dtype), *args[1:]

    call = trials.step.call_site
    callers = (each for each in trials.subject.loop.stack[1:] if call is not None and each.file == call.file)
    origins = (each for site in (call, *callers) for each in hints.origins(site))
    yield SettingChange(
        "the inputs standardised",
        Variation(applied=lambda: layer.register_forward_pre_hook(standardise)),
        f"the inputs are not standardised (their features have means up to {float(mean.abs().max()):.3g} "
        f"and standard deviations up to {typical:.3g})",
        "scale each feature to a mean near 0 and a standard deviation near 1",
        next(origins, None) or frameworks.nearest(frameworks.given("train_dataset"), call) or call,
        call,
        True,
    )


def _outputs(trials: Trials, seen: _FirstPass, origins: Origins) -> Iterator[SettingChange]:
    layer, size = trials.last_layer, seen.output_size
    if layer is None or not 0 < size < math.inf or MIN_OUTPUT_SCALE < size < MAX_SCALE:
        return
    trained = [each for each in layer.parameters(recurse=False) if any(each is other for other in trials.weights)]

    @contextlib.contextmanager
    def rescaled() -> Iterator[None]:
        for each in trained:
            each.detach().div_(size)
        yield

    built_at = origins.site_of(layer)
    by_hand = hints.initialisers(built_at.file) if built_at is not None else []
    cause = (
        f"the outputs of the last {type(layer).__name__} layer start at a size of {size:.3g}, where about 1 is usual"
    )
    fix = "initialise the weights as PyTorch does by default"
    if trained:
        at = by_hand[-1] if by_hand else built_at
        yield SettingChange("the output layer rescaled", Variation(applied=rescaled), cause, fix, at, built_at, True)


def _precision(trials: Trials) -> Iterator[SettingChange]:
    step = trials.step
    halves = [(each, each.dtype) for each in (*step.model.parameters(), *step.model.buffers()) if each.dtype in _HALVES]
    if not trials.subject.is_half or sum(each.nbytes for each, _ in halves) > MAX_WIDENED_BYTES:
        return

    def widen(_: nn.Module, args: tuple[Any, ...]) -> Any:
        return tuple(each.float() if isinstance(each, Tensor) and each.dtype in _HALVES else each for each in args)

    @contextlib.contextmanager
    def widened() -> Iterator[None]:
        enable: Callable[..., None] = torch.set_autocast_enabled
        patches = Patches(step.boundary)
        patches.replace(torch, "set_autocast_enabled", lambda *args: enable(*args[:-1], False))
        patches.on_undo(nn.modules.module.register_module_forward_pre_hook(widen).remove)
        for tensor, dtype in halves:
            tensor.data = tensor.data.float()
            patches.on_undo(functools.partial(_narrow, tensor, dtype))
        try:
            yield
        finally:
            patches.undo()

    by_cast = frameworks.given(r"(torch_)?dtype|precision", "float16|half|16"), frameworks.called("half|bfloat16")
    by_autocast = frameworks.called("autocast"), frameworks.given("(mixed_)?precision|bf16|fp16")
    finder = frameworks.either(*(by_cast if halves else by_autocast))
    # The model is cast before its inputs are.
    at = frameworks.nearest(lambda file: sorted(finder(file))[: 1 if halves else None], step.call_site)
    cause = f"{'weights in' if halves else 'autocast to'} 16 bits round{'' if halves else 's'} away what it needs"
    fix = "keep the weights in float32, and use autocast" if halves else "run the sensitive layers in float32"
    yield SettingChange("full precision", Variation(applied=widened), cause, fix, at, None, True)


def _narrow(tensor: Tensor, dtype: torch.dtype) -> None:
    tensor.grad, tensor.data = None, tensor.data.to(dtype)
