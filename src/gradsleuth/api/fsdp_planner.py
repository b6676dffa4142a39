"""Plan a model's FSDP units ahead of time, and lay the plan out as a table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.fsdp.wrap import CustomPolicy

from gradsleuth.analysis.distributed.fsdp_units import Unit, UnitPlan, repeated_blocks
from gradsleuth.api.fsdp_plan import FsdpPlan
from gradsleuth.capture.core import module_inspection
from gradsleuth.capture.core.frames import global_name
from gradsleuth.capture.fsdp.survey import Survey, is_policy, is_unit
from gradsleuth.facts.units import size
from gradsleuth.rules.distributed import wrap_advice

_HEADINGS = ("Unit", "Class", "Count", "Holds", "Dtype", "Size of each")


def plan(model: nn.Module, policy: object, ignored_states: Iterable[object]) -> FsdpPlan:
    ignored = _validate(model, policy, ignored_states)
    survey = Survey(model)
    survey.leave_out(ignored)
    weights = [weight for layer in survey.model.walk() for weight in layer.weights]
    if not weights:
        raise ValueError("the model has no parameters for FSDP to shard")
    if not_floating := [weight.name for weight in weights if not survey.tensors[weight].is_floating_point()]:
        names = wrap_advice.listing(not_floating)
        raise ValueError(f"FSDP shards only floating-point parameters; pass {names} as ignored_states")
    survey.read_code()
    if policy is not None:
        survey.apply_policy(policy)
    unit_plan = UnitPlan(survey.model, list(repeated_blocks(survey.model)) if policy is None else ())
    options = {survey.modules[layer]: survey.options.get(layer) or True for layer in unit_plan.chosen}
    return FsdpPlan(
        CustomPolicy(_OptionsByModule(options)),
        any(unit.mixes_freezing for unit in unit_plan.units),
        {unit.layer.name: tuple(weight.name for weight in unit.weights) for unit in unit_plan.units},
        tuple(unit_plan.obstacles()),
        "\n".join(_text(unit_plan, global_name(model) or "model")),
    )


class _OptionsByModule(dict[nn.Module, Any]):
    """The wrapping options for each module. It is not a closure, so that launchers can pickle it with the model."""

    def __call__(self, module: nn.Module) -> Any:
        return self.get(module, False)


def _validate(model: object, policy: object, ignored_states: object) -> list[object]:
    """Raise an error for invalid arguments, and return the ignored states as a list."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if policy is not None and not is_policy(policy):
        raise TypeError(
            "policy must be what FSDP takes as auto_wrap_policy, such as ModuleWrapPolicy({Block}), "
            "or a function of module, recurse and nonwrapped_numel"
        )
    ignored = list(ignored_states) if isinstance(ignored_states, Iterable) else [None]
    if not all(isinstance(state, nn.Module | nn.Parameter) for state in ignored):
        raise TypeError("ignored_states must be a list of modules or of parameters")
    tensors = module_inspection.parameters(model)
    has_units = any(is_unit(layer) for _, layer in module_inspection.tree(model))
    if has_units or any(map(module_inspection.is_flattened, tensors)):
        raise ValueError("the model is wrapped in FSDP already; plan before wrapping")
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("the model has lazy parameters; run one forward pass first")
    return ignored


def _text(unit_plan: UnitPlan, variable: str) -> list[str]:
    rows = [_HEADINGS, *map(_row, wrap_advice.group_similar(unit_plan.units))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    if unit_plan.mixed:
        lines += ["", "Wrapping cannot separate these:", *(f"- {text}" for text in wrap_advice.obstacles(unit_plan))]
        wasted = sum(weight.size for unit in unit_plan.mixed if unit.mixes_freezing for weight in unit.frozen)
        cost = f" ({size(wasted)} over all ranks)" if wasted else ""
        lines.append(f"What to do: {wrap_advice.remedy(unit_plan)}{cost}.")
    else:
        lines += ["", "No unit mixes frozen and trainable parameters, or different dtypes."]
    lines += [f"Note: {text}." for text in wrap_advice.remarks(unit_plan)]
    return [*lines, "", "The policy, written out:", f"    {wrap_advice.policy(unit_plan, variable)}"]


def _row(group: list[Unit]) -> tuple[str, ...]:
    unit = group[0]
    title = wrap_advice.title(unit.layer)
    name = title if len(group) == 1 else wrap_advice.pattern(title)
    holds = "MIXED" if unit.mixes_freezing else "trainable" if unit.trainable else "frozen"
    total = sum(weight.size for weight in unit.weights)
    return name, unit.layer.kind, str(len(group)), holds, ", ".join(unit.dtypes), size(total)
