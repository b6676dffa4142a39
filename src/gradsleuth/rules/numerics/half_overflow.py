"""A float16 result overflows, and a later operator hides the infinity before it becomes a NaN.

The largest float16 number is 65504, which the square of 256 already exceeds. Dividing by the infinity gives zero, so a
normalisation returns zeros, clipping erases the gradients, or Adam stops moving, while the loss looks normal. The rule
does not report masks, or overflows that the program clamps or tests for.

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

_DIVISIONS = frozenset({"div", "reciprocal", "rsqrt"})
_NOT_OVERFLOWS = _DIVISIONS | {"exp", "full", "full_like", "new_full", "fill", "masked_fill", "scalar_tensor", "where"}
_CHOICES = frozenset({"argmin", "argmax", "min", "max", "topk", "sort"})
_HANDLERS = ("clamp", "nan_to_num", "isinf", "isfinite", "minimum", "where", "masked_fill", "eq", "ne")


class HalfOverflow(Rule):
    name = "numerics/half-overflow"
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
        event = self.run.non_finite.event
        if event is not None and event.latest >= flow.tape.step - 1:
            return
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
                self._report(operator, division)
                return

    def _report(self, operator: Operator, division: Operator) -> None:
        name = wording.operator(operator.name)
        origin = tape_origin.from_operator(tape_origin.OriginKind.FORWARD, self.run.step, operator)
        self.report(
            Severity.WARNING,
            f"{name}{origins.in_module(origin)} overflows float16, and {wording.operator(division.name)} hides it",
            at=operator.site,
            fix="compute this in float32, with .float() on the input, or use bfloat16",
            related=[(division.site, "the infinity disappears here")],
            details=origins.describe_inputs(origin),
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


def _is_all_infinite(operator: Operator) -> bool:
    return (extent := operator.outputs[0].extent) is not None and extent.low == math.inf
