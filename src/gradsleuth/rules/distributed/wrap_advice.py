"""Describe a plan for FSDP's units in words, and as a wrap policy that the user can paste into the program."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from gradsleuth.analysis.code import source
from gradsleuth.analysis.distributed.fsdp_units import Unit, UnitPlan, chosen_by_user, describe, units
from gradsleuth.analysis.memory.occupancy import grouped
from gradsleuth.facts.fsdp import FsdpLayer, FsdpWeight, Wrapped, WrapRefused
from gradsleuth.facts.subjects import Site

MAX_NAMED = 6  # A list in a message names at most this many kinds of unit or of obstacle.
MAX_PARAMETERS = 24  # At most this many kinds of parameter are named for a unit. A transformer block has up to 16.

_NUMBER = re.compile(r"(?<![^.\s])\d+(?![^.\s,:])")


def pattern(name: str) -> str:
    """Return the name with "*" in place of each index, such as "blocks.*.attention"."""
    return _NUMBER.sub("*", name)


def listing(names: Iterable[str], limit: int = MAX_NAMED) -> str:
    """Return the names as one phrase, in which names that differ only in their indices count as one."""
    groups = grouped(names, pattern)
    parts = [", ".join(same) if len(same) <= 2 else f"{key} ({len(same)})" for key, same in groups.items()]
    more = sum(map(len, list(groups.values())[limit:]))
    return ", ".join(parts[:limit]) + (f" and {more} more" if more else "")


def title(layer: FsdpLayer) -> str:
    return layer.name or "the root"


def group_similar(found: Iterable[Unit]) -> list[list[Unit]]:
    """Group the units that differ only in the indices in their names."""

    def outline(unit: Unit) -> object:
        weights = [(_relative_name(each, unit), each.trainable, each.dtype, each.count) for each in unit.weights]
        return pattern(unit.layer.name), unit.layer.kind, *weights

    return list(grouped(found, outline).values())


def _relative_name(weight: FsdpWeight, unit: Unit) -> str:
    return weight.name.removeprefix(f"{unit.layer.name}.")


def contents(found: Sequence[Unit], *, by_dtype: bool) -> list[str]:
    """Return one line for each group of similar units, which lists their parameters by dtype or by frozen state."""
    lines = []
    for group in group_similar(found):
        unit = group[0]
        by_kind = grouped(unit.weights, lambda weight: describe(weight, by_dtype=by_dtype))
        names = {kind: [_relative_name(weight, unit) for weight in weights] for kind, weights in by_kind.items()}
        parts = "; ".join(f"{kind} {listing(each, MAX_PARAMETERS)}" for kind, each in names.items())
        lines.append(f"{listing(title(each.layer) for each in group)} [{unit.layer.kind}]: {parts}")
    return lines


def obstacles(plan: UnitPlan) -> list[str]:
    """Return the plan's obstacles, with those that differ only in their indices merged."""
    groups = grouped(plan.obstacles(), pattern)
    lines = [same[0] + (f" (and {len(same) - 1} more like it)" if len(same) > 1 else "") for same in groups.values()]
    return lines[:MAX_NAMED] + ([f"and {len(lines) - MAX_NAMED} more kinds"] if len(lines) > MAX_NAMED else [])


def remedy(plan: UnitPlan) -> str:
    """Return the advice for the units that no policy can separate, or "" if there are none."""
    if any(unit.mixes_dtypes for unit in plan.mixed):
        return "cast those parameters to one dtype, or pass the frozen ones among them as ignored_states"
    if plan.mixed:
        return "pass use_orig_params=True, which costs a gradient for the frozen parameters that stay in mixed units"
    return ""


def remarks(plan: UnitPlan) -> list[str]:
    """Return which of the user's units must not be wrapped, and what to take care of in the new units."""
    names = listing(map(title, plan.dropped))
    return [*(f"{names} must not be wrapped: {plan.barred[first]}" for first in plan.dropped[:1]), *plan.cautions()]


def caveats(plan: UnitPlan) -> list[str]:
    """Return the obstacles and the remarks, as details for a finding."""
    return [*(f"no policy can help where {text}" for text in obstacles(plan)), *remarks(plan)]


def policy(plan: UnitPlan, variable: str) -> str:
    """Return the policy as source code. If class names do not identify the units, it uses `re` and the model."""
    layers = [layer for layer in plan.model.walk() if layer is not plan.model]
    kinds = list(dict.fromkeys(layer.kind for layer in layers if layer in plan.chosen))
    by_kind = {layer for layer in layers if layer.kind in kinds}
    same = [unit.weights for unit in units(plan.model, by_kind)] == [unit.weights for unit in plan.units]
    if same and by_kind.isdisjoint(plan.barred):
        names = ", ".join(f'"{kind}"' for kind in kinds)
        return f"CustomPolicy(lambda m: type(m).__name__ in [{names}])"
    others = {pattern(layer.path) for layer in layers if layer not in plan.chosen}
    endings = {path[dot.start() :] for path in (f".{other}" for other in others) for dot in re.finditer(r"\.", path)}
    paths = (layer.path for layer in layers if layer in plan.chosen)
    expression = "|".join(dict.fromkeys(_expression(path, others, endings) for path in paths))
    found = f'{{m for n, m in {variable}.named_modules() if re.fullmatch(r"{expression}", n)}}'
    return f"CustomPolicy({found}.__contains__)"


def _expression(path: str, others: set[str], endings: set[str]) -> str:
    """Return the shortest regular expression that matches `path` and similar paths, and none of the `others`."""
    general = pattern(path)
    if general in others:
        return re.escape(path)
    own = [general[dot.start() :] for dot in re.finditer(r"\.(?!\*)", general)]
    ending = next((each for each in reversed(own) if each not in endings), None)
    return (re.escape(general) if ending is None else ".*" + re.escape(ending)).replace(r"\*", r"\d+")


def how_to_wrap(plan: UnitPlan, fact: Wrapped | WrapRefused, *, has_orig_params: bool = False) -> str:
    """Return the complete fix for a finding, including the imports that the policy needs."""
    if plan.chosen == chosen_by_user(plan.model):
        return remedy(plan)
    text = policy(plan, _model_expression(fact.site) or fact.variable or "model")
    imports = "re, and " if "re.fullmatch" in text else ""
    steps = [remedy(plan)] * bool(plan.mixed and not has_orig_params)
    if any(layer.wrapped for layer in plan.model.walk()):
        steps.append("drop the FSDP calls on the inner layers")
    steps.append(f"import {imports}CustomPolicy from torch.distributed.fsdp.wrap, and pass auto_wrap_policy={text}")
    return "; ".join(steps)


def _model_expression(site: Site | None) -> str | None:
    """Return the expression for the model on the line that wraps it."""
    for call in source.calls(site):
        given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "module")]
        name = source.last_name(call.func) or ""
        wraps = "FSDP" in name or "FullySharded" in name
        if wraps and given and isinstance(given[0], ast.Name | ast.Attribute | ast.Subscript):
            return ast.unparse(given[0])
    return None


def frozen_at(weights: Iterable[FsdpWeight], site: Site | None) -> list[Site]:
    """Return the lines that freeze these weights, starting with the line that freezes most."""
    frozen = [weight for weight in weights if not weight.trainable]
    made_frozen = {weight: weight.made_at for weight in frozen if "requires_grad" in source.line(weight.made_at)}
    lines = Counter(weight.frozen_at or made_frozen.get(weight) for weight in frozen)
    files = {place.file for place in (site, *(weight.made_at for weight in frozen)) if place is not None}
    found = [line for line, _ in lines.most_common() if line is not None]
    return found or list(filter(None, [source.freeze_site(files, "requires_grad", calls_too=True)]))
