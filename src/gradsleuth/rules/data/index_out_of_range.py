"""The program raised an error because an index or a class label is out of range for the model.

On an accelerator the error is "device-side assert triggered". It is raised at some later line, and the device can no
longer be read. gradsleuth then takes the value from a step that it recorded operator by operator, or infers it from the
batches and datasets that are still on the host.

Bad:

    for x, y in batches:
        train_on(x, y + 1)

Good:

    for x, y in batches:
        train_on(x, y)
"""

import ast
import re

from gradsleuth.analysis.code import hints, operands, source
from gradsleuth.facts.crashes import Frame, Lookup, OutOfRange, Variable, VariableKind
from gradsleuth.rules.base import Component, FrameworkSetting, Rule, Severity, Site, on

_LOSSES = ("cross_entropy", "nll_loss")
_IN_THE_MESSAGE = re.compile(r"index (-?\d+) is out of bounds for dimension (?:with|\d+ with) size (\d+)")


class IndexOutOfRange(Rule):
    name = "data/index-out-of-range"
    uses = (Component.CRASHES,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)

    @on(OutOfRange)
    def on_out_of_range(self, fact: OutOfRange) -> None:
        crash, details = fact.crash, []
        found = fact.seen or (None if fact.on_device else _from_frames(fact))
        if found is None and fact.on_device and (inferred := _from_host_data(fact)) is not None:
            found, where = inferred[:2], inferred[2]
            details.append(f"inferred: the device cannot be read, and {where} holds that value")
        if found is None:
            self._report_candidates(fact)
            return
        lookup, value = found
        classes = lookup.operator in (*_LOSSES, "one_hot")
        layer = fact.layers.get(lookup.limit) if lookup.operator in (*_LOSSES, "embedding") else None
        limit = f"{lookup.limit:,} {'classes' if classes else 'rows' if layer else 'items'}"
        details.append(f"the limit is set by {layer.name}" if layer else f"valid values are 0 to {lookup.limit - 1}")
        if fact.on_device:
            details.append("the device stopped here; the traceback shows the line at which the host noticed")
        fix = f"keep the values from 0 to {lookup.limit - 1}"
        if value > 0:
            fix += f", or make room for {value + 1:,}"
            fix += "; check whether the values count from 1" if value == lookup.limit else ""
        elif lookup.operator in _LOSSES:
            fix += f", or pass ignore_index={value}"
        origins = [each for frame in crash.user_frames[::-1] for each in hints.origins(frame.site)]
        self.report(
            Severity.ERROR,
            f"{lookup.operator} is given {'class' if classes else 'index'} {value:,}, and there are only {limit}",
            at=lookup.site,
            fix=fix,
            related=[
                (layer.made_at if layer else None, "the size is set here"),
                *((site, "the data is prepared here") for site in (_defining_line(fact, value), *origins[:1])),
            ],
            details=details,
            evidence={"operator": lookup.operator, "value": value, "limit": lookup.limit},
        )

    def why_passed(self) -> str | None:
        return "the program raised no error about an index or a class"

    def _report_candidates(self, fact: OutOfRange) -> None:
        lookups = [lookup for lookup in fact.lookups if fact.on_device and not lookup.on_host]
        if not lookups:
            self.decline("the program raised an error about an index, and its value or limit could not be read")
        else:
            self.report(
                Severity.NOTE,
                "the device stopped at an assertion, which is most often an index or a class out of range",
                at=lookups[0].site,
                fix=f"run again with --deep-at {self.run.step + 1}, which checks each index before the device does",
                related=[(each.site, f"{each.operator} takes 0 to {each.limit - 1}") for each in lookups[1:4]],
                details=[f"the first candidate, {lookups[0].operator}, takes 0 to {lookups[0].limit - 1}"],
                evidence={"lookups": len(lookups)},
            )


def _from_frames(fact: OutOfRange) -> tuple[Lookup, int] | None:
    """Return the failed lookup and its bad value for a crash on the host, where the traceback ends in that lookup."""
    crash = fact.crash
    if not crash.frames:
        return None
    frame, in_message = crash.frames[0], _IN_THE_MESSAGE.search(crash.message)
    table, scores, indices = (frame.variables.get(name) for name in ("weight", "input", "target"))
    if frame.function.startswith("embedding") and table and scores:
        lookup, integers = Lookup("embedding", crash.site, table.shape[0]), scores.integers
    elif frame.function in _LOSSES and scores and indices:
        ignored = frame.variables["ignore_index"].integers[0] if "ignore_index" in frame.variables else None
        limit = scores.shape[min(len(scores.shape) - 1, 1)]
        lookup, integers = Lookup(frame.function, crash.site, limit, ignored=ignored), indices.integers
    elif in_message is not None:
        return Lookup("indexing", crash.site, int(in_message[2])), int(in_message[1])
    else:
        seen = (each for each in fact.lookups if each.site == crash.site)
        known = _one_hot(frame) if "Class values" in crash.message else next(seen, None)
        if known is None:
            return None
        lookup, integers = known, tuple(n for each in operands.tensors(frame).values() for n in each.integers)
    value = lookup.invalid_index(integers)
    return None if value is None else (lookup, value)


def _one_hot(frame: Frame) -> Lookup | None:
    """Return the lookup of a `one_hot()` call on the frame's line, if its number of classes can be read."""
    for call in source.calls(frame.site):
        given = [*call.args[1:], *(each.value for each in call.keywords if each.arg == "num_classes")]
        if source.last_name(call.func) == "one_hot" and given:
            text = ast.unparse(given[0])
            variable = frame.variables.get(text)
            if text.isdigit():
                return Lookup("one_hot", frame.site, int(text))
            if variable is None or variable.kind is not VariableKind.NUMBER:
                return None
            return Lookup("one_hot", frame.site, variable.integers[0])
    return None


def _from_host_data(fact: OutOfRange) -> tuple[Lookup, int, str] | None:
    """Infer the lookup that failed on the device, its bad value, and the name of the host tensor that holds the value.

    The tensor must be shaped like the lookup's indices, lie mostly within its limit, and fit no other lookup better.
    """
    lookups = [lookup for lookup in fact.lookups if not lookup.on_host]
    candidates = [("the latest batch from the dataloader", each) for each in fact.delivered]
    candidates += [pair for frame in fact.crash.user_frames for pair in frame.variables.items()]
    ranked = []
    for name, variable in candidates:
        has_integers = variable.kind is VariableKind.TENSOR and variable.integers
        fitting = [each for each in lookups if has_integers and _fits(variable, each)]
        in_range = [each for each in fitting if each.invalid_index(variable.integers) is None]
        for lookup in fitting:
            value = lookup.invalid_index(variable.integers)
            if value is not None and not any(each.highest_seen <= 2 * value + 1 for each in in_range):
                ranked.append((variable in fact.delivered, -abs(value) / lookup.limit, (lookup, value, name)))
    return max(ranked, key=lambda entry: entry[:2])[-1] if ranked else None


def _fits(variable: Variable, lookup: Lookup) -> bool:
    middle = variable.integers[(len(variable.integers) - 1) // 2]
    return middle < lookup.limit and (len(lookup.shape) == 1 or len(variable.shape) in (1, len(lookup.shape)))


def _defining_line(fact: OutOfRange, value: int) -> Site | None:
    """Return the line that assigns the longest tensor variable whose lowest or highest element is `value`."""
    holders = [
        (each.shape[:1], frame, name)
        for frame in fact.crash.user_frames
        for name, each in frame.variables.items()
        if each.kind is VariableKind.TENSOR and value in each.integers[:1] + each.integers[-1:] and name.isidentifier()
    ]
    if not holders:
        return None
    _, frame, name = max(holders, key=lambda entry: entry[0])
    binding = operands.latest_binding(name, frame.site)
    return binding.site if binding is not None else None
