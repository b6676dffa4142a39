"""A custom `autograd.Function` returns a gradient that is not the derivative of its forward.

Its forward is replayed on copies with autograd on, and the two gradients are compared. Straight-through
estimators, gradient reversal and scaling of an identity, and surrogates for steps and roundings are left
alone.

Bad:

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3 * ctx.saved_tensors[0]

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(Cube.apply(model(x)), y).backward()
        optimizer.step()

Good:

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3 * ctx.saved_tensors[0] ** 2

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(Cube.apply(model(x)), y).backward()
        optimizer.step()
"""

from __future__ import annotations

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import ESCAPES, STAIRCASES, Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.requests import AuditBackward, BackwardAudit
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import CustomBackward, CustomCall, Tape
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

ERROR = 0.15  # Relative. Approximations in use, such as the adjoint of a coarse ODE solver, stay below this.
EPSILONS = 32  # Of the coarsest dtype, for rounding that builds up over a sum.
UPDATES = 3  # As for a cut graph.
AUDITS = 2  # That must disagree.

_QUANTISERS = STAIRCASES | {"argmax", "argmin", "bucketize", "searchsorted", "topk", "sort", "kthvalue"}
_SHAPERS = frozenset({"clamp", "clamp_min", "clamp_max", "sign", "round", "linalg_vector_norm", "nan_to_num", "relu"})
_COMPARISONS = frozenset({"gt", "ge", "lt", "le"})


class CustomBackwardWrong(Rule):
    name = "gradient/custom-backward"
    framework_settings = (FrameworkSetting.LOSS,)
    explains = (
        "numerics/born-in-backward",
        "numerics/divergence",
        "model/dead-layer",
        "gradient/exploding",
        "gradient/vanishing",
        "gradient/always-zero",
        "gradient/unused-parameters",
    )
    needs_tapes = AUDITS

    def start(self) -> None:
        self._strikes: BoundedDict[Site | None, int] = BoundedDict(int)
        self._obstacles: BoundedDict[str, str] = BoundedDict(str)
        self._audited: BoundedDict[str, bool] = BoundedDict(bool)

    def why_not_checked(self) -> str | None:
        reasons = [f"{name}: {skip_reason}" for name, skip_reason in self._obstacles.items() if not self._audited[name]]
        return "; ".join(reasons) or super().why_not_checked()

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        nodes = flow.tape.nodes
        if not any(n.parameter and n.parameter.training and self.run.is_trained(n.parameter) for n in nodes):
            return  # A saliency method changes the backward on purpose.
        for node in nodes:
            if node.call is not None and node.call.backward_at is not None and not node.call.checkpoint:
                self._judge_silence(node.call, graph.parameters_behind(nodes, graph.shut_edges(node)))
        for backward in flow.tape.custom_backwards:
            call = backward.call
            if call.checkpoint or self.has_reported(call.backward_at) or not backward.returned:
                continue
            uses, reshapes = _use_of_incoming(flow.tape, backward)
            if not uses and not backward.incoming_all_ones:
                self._report_ignored(call)
            elif not reshapes:
                self.send(AuditBackward(call))

    @on(BackwardAudit)
    def audited(self, audit: BackwardAudit) -> None:
        call, worst = audit.call, audit.worst
        if audit.skip_reason:
            self._obstacles[call.name] = audit.skip_reason
            return
        self._audited[call.name] = True
        quantises = not _QUANTISERS.isdisjoint(name.rstrip("_") for name in audit.forward_operators)
        if (
            worst is None
            or audit.identity
            or audit.spare_argument
            or quantises
            or worst.error < max(ERROR, EPSILONS * audit.epsilon)
        ):
            return
        self._strikes[call.backward_at] += 1
        if self._strikes[call.backward_at] < AUDITS or self.has_reported(call.backward_at):
            return
        if abs(worst.cosine) > 0.9999:
            shape = f"it is the true gradient times {wording.figure(worst.ratio * worst.cosine)}"
        else:
            shape = f"cosine {worst.cosine:.2f} with the true gradient, at {wording.figure(worst.ratio)} times its norm"
        self.report(
            Severity.WARNING,
            f"{call.name}.backward is off by {worst.error:.0%} for tensor argument {worst.argument + 1}",
            at=call.backward_at,
            fix="correct the formula, and confirm it with torch.autograd.gradcheck in float64",
            related=[(call.returns_at, "it returns here"), (call.site, "it is applied here")],
            details=[f"compared with autograd's derivative of the same forward: {shape}"],
            evidence={"error": worst.error, "cosine": worst.cosine, "ratio": worst.ratio},
        )

    def _judge_silence(self, call: CustomCall, behind: list[Parameter]) -> None:
        histories = {parameter: self.run.histories[parameter] for parameter in behind}
        starved = [p for p, h in histories.items() if h.updates >= UPDATES and not (h.passes or h.nonzero or h.moved)]
        if starved and not self.has_reported(call.backward_at):
            self.report(
                Severity.WARNING,
                f"{call.name}.backward returns None for an input, which leaves {wording.names(starved)} unchanged",
                at=call.backward_at,
                fix="return a gradient for that input, or freeze these parameters",
                related=[(call.returns_at, "it returns here"), (call.site, "it is applied here")],
                parameters=starved,
                details=[f"an optimizer holds them, and they have had no gradient in {UPDATES} updates"],
                evidence={"function": call.name, "parameters": len(starved)},
            )

    def _report_ignored(self, call: CustomCall) -> None:
        self.report(
            Severity.ERROR,
            f"{call.name}.backward ignores the gradient that it is given",
            at=call.backward_at,
            fix="multiply the local derivative by the incoming gradient, as the chain rule requires",
            related=[(call.returns_at, "it returns here"), (call.site, "it is applied here")],
            details=[
                "what it returns is not computed from the incoming gradient, which is not all ones; "
                "so every sign, weight and mean after it is lost"
            ],
            evidence={"function": call.name},
        )


def _use_of_incoming(tape: Tape, backward: CustomBackward) -> tuple[bool, bool]:
    """Whether the result comes from the incoming gradient, and whether that is clipped or such on purpose."""
    tainted = {value.storage for value in backward.incoming}
    escaped = reshapes = False
    for operator in tape.operators[backward.operators.start : backward.operators.stop]:
        if operator.name.endswith("_like") or all(value.storage not in tainted for value in operator.inputs):
            escaped |= "empty" in operator.name or "." in operator.name  # A kernel of its own may fill it.
            continue
        escaped |= operator.name in ESCAPES
        reshapes |= operator.name.rstrip("_") in _SHAPERS | _COMPARISONS
        tainted.update(value.storage for value in operator.outputs)
    used = escaped or None in tainted or any(value.storage in tainted for value in backward.returned)
    return used, reshapes
