"""Every rule, found by looking in the families' folders, and the choice of some by name."""

from __future__ import annotations

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsleuth.facts.findings import RulePlots

if TYPE_CHECKING:
    from gradsleuth.rules.base import Rule

FAMILIES = (
    "loop",
    "gradient",
    "update",
    "loss",
    "numerics",
    "model",
    "data",
    "memory",
    "device",
    "kernel",
    "distributed",
)


@functools.cache
def manuals() -> dict[str, str]:
    """Return each rule's manual page, by the name of the rule."""
    return {name: rule.manual() for name, rule in rules().items()}


def plots() -> RulePlots:
    return {name: rule.plots for name, rule in rules().items()}


@functools.cache
def rules() -> dict[str, type[Rule]]:
    from gradsleuth.rules.base import Rule

    found = {}
    for family in FAMILIES:
        package = importlib.import_module(f"gradsleuth.rules.{family}")
        for entry in pkgutil.iter_modules(package.__path__):
            for member in vars(importlib.import_module(f"{package.__name__}.{entry.name}")).values():
                if isinstance(member, type) and issubclass(member, Rule) and "name" in vars(member):
                    found[member.name] = member
    return found


@functools.cache
def symptoms() -> dict[str, set[str]]:
    """For each rule, those whose findings it can explain."""
    return {
        name: {*rule.explains, *(other for other, kind in rules().items() if name.partition("/")[0] in kind.symptom_of)}
        for name, rule in rules().items()
    }


def matching(name: str) -> list[str]:
    """The rules that a full name, a name without its family, or a family stands for."""
    wanted = name.lower().replace("_", "-")
    found = [rule for rule in manuals() if wanted == rule or wanted in rule.split("/")]
    if not found:
        known = [*manuals(), *FAMILIES, *(rule.partition("/")[2] for rule in manuals())]
        close = difflib.get_close_matches(wanted, known, n=1)
        hint = f"did you mean '{close[0]}'?" if close else "`gradsleuth rule` lists them"
        raise ValueError(f"no rule or family is called '{name}'; {hint}")
    return found


def named(entries: Iterable[str]) -> set[str]:
    """Each entry may hold several names, separated by commas."""
    return {rule for entry in entries for name in entry.split(",") if name.strip() for rule in matching(name.strip())}


def choose(select: Iterable[str], ignore: Iterable[str]) -> tuple[str, ...]:
    """All rules if `select` is empty."""
    selected, ignored = named(select), named(ignore)
    chosen = tuple(rule for rule in manuals() if (rule in selected or not selected) and rule not in ignored)
    if not chosen:
        raise ValueError("every selected rule is also ignored, so nothing would be checked")
    return chosen
