"""A float16 result overflows, and a later operator hides the infinity before it becomes a NaN.

The largest float16 number is 65504, which the square of 256 already exceeds. Dividing by the infinity gives zero, so a
normalisation returns zeros, clipping erases the gradients, or Adam stops moving, while the loss looks normal. The rule
does not report masks, or overflows that the program clamps or tests for. If the true quotient would be tiny
beside the other results of the division, the finding is only a note.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        out = model(x)
        weights = torch.full((16, 3), 5000.0).half()
        (loss_fn(out, y) + (weights * out.square()).sum() / weights.sum()).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        out = model(x)
        weights = torch.full((16, 3), 5000.0).half()
        (loss_fn(out, y) + (weights * out.square()).sum() / weights.float().sum()).backward()
        optimizer.step()
"""

import math

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.numerics import tape_origin
from gradsleuth.facts.loop import Update
from gradsleuth.facts.tape import Operator, Phase, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, Optimizer, Rule, Severity, on
from gradsleuth.rules.numerics import origins

LARGEST_HALF = 65504.0
NEGLIGIBLE = 0.01  # A quotient below this fraction of the largest one changes little when it becomes zero.

_DIVISIONS = frozenset({"div", "reciprocal", "rsqrt"})
_NOT_OVERFLOWS = _DIVISIONS | {"exp", "full", "full_like", "new_full", "fill", "masked_fill", "scalar_tensor", "where"}
_CHOICES = frozenset({"argmin", "argmax", "min", "max", "topk", "sort"})
_HANDLERS = ("clamp", "nan_to_num", "isinf", "isfinite", "minimum", "where", "masked_fill", "eq", "ne")


class HalfOverflow(Rule):
    name = "numerics/half-overflow"
    examines = "recorded float16 step"
    if_absent = "the program computes nothing in float16"
    framework_settings = (FrameworkSetting.PRECISION,)
    explains = (
        *origins.SYMPTOMS,
        *("update/lost-to-rounding", "loop/clip-limit", "loop/cleared-before-step", "data/target-scale"),
    )
    needs_tapes = 1

    def start(self) -> None:
        self._optimizer: Optimizer | None = None

    @on(Update)
    def on_update(self, fact: Update) -> None:
        self._optimizer = fact.optimizer

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        if not any(value.dtype == "float16" for operator in flow.operators for value in operator.outputs):
            return
        self.examined()
        trained = {node.parameter for node in flow.tape.nodes}
        recent = (event for event in self.run.non_finite.events if event.latest >= flow.tape.step - 1)
        if any(not event.parameters or not trained.isdisjoint(event.parameters) for event in recent):
            return  # The infinity was not hidden, and another rule reports it.
        update = next((operator.index for operator in flow.operators if operator.phase is Phase.OPTIMIZER), 0)
        for operator in flow.operators:
            if not any(map(_overflowed, operator.outputs)):
                continue
            if operator.phase is Phase.OPTIMIZER:
                self._report_state(operator)
                return
            finite = not any(tape_origin.is_non_finite(value.extent) for value in operator.inputs)
            overflows = finite and operator.name.rstrip("_") not in _NOT_OVERFLOWS
            division = _hidden_by(flow, operator) if overflows else None
            if division is not None and (division.index in flow.feeding or division.index < update):
                harmless = _is_negligible(flow, operator, division)
                if not (harmless and self.has_reported(operator.site)):
                    self._report(flow, operator, division, harmless=harmless)
                if not harmless:
                    return

    def _report(self, flow: Flow, operator: Operator, division: Operator, *, harmless: bool) -> None:
        name = wording.operator(operator.name)
        origin = tape_origin.from_operator(tape_origin.OriginKind.FORWARD, self.run.step, operator)
        small = ["the quotients that become zero would be tiny beside the others"] if harmless else []
        self.report(
            Severity.NOTE if harmless else Severity.WARNING,
            f"{name}{origins.in_module(origin)} overflows float16, and {wording.operator(division.name)} hides it",
            at=operator.site,
            fix="compute this in float32, with .float() on the input, or use bfloat16",
            related=[(division.site, "the infinity disappears here")],
            parameters=[node.parameter for node in flow.tape.nodes if node.parameter is not None],
            details=[*origins.describe_inputs(origin), *small],
            evidence={"operator": name, "phase": "forward"},
        )

    def _report_state(self, operator: Operator) -> None:
        optimizer, name = self._optimizer, wording.operator(operator.name)
        site = (optimizer.built_at if optimizer is not None else None) or operator.site
        cast_at = optimizer.parameters[0].cast_at if optimizer is not None and optimizer.parameters else None
        if not self.has_reported(site):
            self.report(
                Severity.WARNING,
                "the optimizer's float16 state has overflowed, so the affected weights no longer move",
                at=site,
                fix="keep the weights in float32 and use autocast, or scale the loss down",
                related=[(cast_at, "the weights are converted here"), (operator.site, "the optimizer steps here")],
                parameters=optimizer.parameters if optimizer is not None else (),
                details=[f"{name} gives an infinity on step {self.run.step - 1}, and the weights stay finite"],
                evidence={"operator": name, "phase": "optimizer"},
            )


def _overflowed(value: Value) -> bool:
    return value.dtype == "float16" and value.extent is not None and value.extent.high == math.inf


def _hidden_by(flow: Flow, start: Operator) -> Operator | None:
    """Return the division or selection that hides the infinity from `start`, unless the program handles it first."""
    carriers, found = [start], None
    for carrier in carriers:
        for reader in flow.readers.get(carrier.index, ()):
            if reader.is_view or any(tape_origin.is_non_finite(value.extent) for value in reader.outputs):
                carriers += [] if any(reader is each for each in carriers) else [reader]
            elif reader.name.startswith(_HANDLERS):
                return None
            elif reader.name.rstrip("_") in _DIVISIONS or (reader.name in _CHOICES and _is_all_infinite(carrier)):
                found = found or reader
    return found


def _is_negligible(flow: Flow, overflow: Operator, division: Operator) -> bool:
    """Return whether the quotients that became zero are sure to be tiny beside the others, and stay so."""
    name = division.name.rstrip("_")
    if name not in _DIVISIONS:
        return False
    between = flow.behind([division.index]) - flow.behind([overflow.index])
    rooted = any(flow.operators[index].name.rstrip("_") in ("sqrt", "rsqrt") for index in between)
    lost = (_magnitude(division.inputs[0]) if name == "div" else 1.0) / LARGEST_HALF ** (0.5 if rooted else 1)
    # A normalisation multiplies the reciprocal by the very values that overflowed.
    results = [(lost, division)] + [
        (lost * _magnitude(value), reader)
        for reader in flow.readers[division.index]
        for value in reader.inputs
        if reader.name.rstrip("_") == "mul" and flow.producer(value) != division.index
    ]
    return all(bound <= NEGLIGIBLE * _magnitude(operator.outputs[0]) for bound, operator in results)


def _magnitude(value: Value) -> float:
    return math.nan if value.extent is None else value.extent.magnitude


def _is_all_infinite(operator: Operator) -> bool:
    return (extent := operator.outputs[0].extent) is not None and extent.low == math.inf
