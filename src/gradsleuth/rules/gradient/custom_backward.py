"""A custom `autograd.Function` returns a gradient that is not the derivative of its forward.

gradsleuth runs the Function's forward again on copies, with autograd on, and compares the two gradients. Deliberate
differences are not reported: straight-through estimators, reversing or scaling the gradient of an identity, and
surrogate gradients for step functions and rounding.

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

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import ESCAPES, STAIRCASES, Flow
from gradsleuth.facts.requests import AuditBackward, BackwardAudit
from gradsleuth.facts.tape import CustomBackward, CustomCall, Tape
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, Related, Rule, Severity, Site, on

UPDATES = 3  # A parameter must miss its gradient for this many updates, as in the rules for a cut graph.
AUDITS = 2  # This many comparisons must disagree before a backward is reported.

_QUANTISERS = STAIRCASES | {"argmax", "argmin", "bucketize", "searchsorted", "topk", "sort", "kthvalue"}
_CLIPPERS = frozenset({"clamp", "clamp_min", "clamp_max", "sign", "round", "linalg_vector_norm", "nan_to_num", "relu"})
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
        self._mismatches: BoundedDict[Site | None, int] = BoundedDict(int)
        self._skip_reasons: BoundedDict[str, str] = BoundedDict(str)
        self._audited: BoundedDict[str, bool] = BoundedDict(bool)

    def why_not_checked(self) -> str | None:
        reasons = [f"{name}: {reason}" for name, reason in self._skip_reasons.items() if not self._audited[name]]
        return "; ".join(reasons) or super().why_not_checked()

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        nodes = flow.tape.nodes
        if not any(n.parameter and n.parameter.training and self.run.is_trained(n.parameter) for n in nodes):
            return  # A saliency method changes the backward on purpose.
        for node in nodes:
            if node.call is not None and node.call.backward_at is not None and not node.call.checkpoint:
                self._check_missing_gradient(node.call, graph.parameters_behind(nodes, graph.blocked_edges(node)))
        for backward in flow.tape.custom_backwards:
            call = backward.call
            if call.checkpoint or self.has_reported(call.backward_at) or not backward.returned:
                continue
            uses, modifies = _use_of_incoming(flow.tape, backward)
            if not uses and not backward.incoming_all_ones:
                self._report_ignored(call)
            elif not modifies:
                self.send(AuditBackward(call))

    @on(BackwardAudit)
    def on_backward_audit(self, audit: BackwardAudit) -> None:
        call, worst = audit.call, audit.worst
        if audit.skip_reason:
            self._skip_reasons[call.name] = audit.skip_reason
            return
        self._audited[call.name] = True
        quantises = not _QUANTISERS.isdisjoint(name.rstrip("_") for name in audit.forward_operators)
        if worst is None or audit.identity or audit.spare_argument or quantises:
            return  # The gradients agree, or differ on purpose.
        self._mismatches[call.backward_at] += 1
        if self._mismatches[call.backward_at] < AUDITS or self.has_reported(call.backward_at):
            return
        if abs(worst.cosine) > 0.9999:
            comparison = f"the result is the true gradient times {wording.figure(worst.ratio * worst.cosine)}"
        else:
            comparison = f"the cosine is {worst.cosine:.2f}, and the ratio of norms is {wording.figure(worst.ratio)}"
        self.report(
            Severity.WARNING,
            f"{call.name}.backward is off by {worst.error:.0%} for tensor argument {worst.argument + 1}",
            at=call.backward_at,
            fix="correct the formula, and confirm it with torch.autograd.gradcheck in float64",
            related=_related(call),
            details=[f"compared with autograd's derivative of the same forward: {comparison}"],
            evidence={"error": worst.error, "cosine": worst.cosine, "ratio": worst.ratio},
        )

    def _check_missing_gradient(self, call: CustomCall, behind: list[Parameter]) -> None:
        histories = {parameter: self.run.histories[parameter] for parameter in behind}
        unreached = [p for p, h in histories.items() if h.updates >= UPDATES and not (h.passes or h.nonzero or h.moved)]
        if unreached and not self.has_reported(call.backward_at):
            self.report(
                Severity.WARNING,
                f"{call.name}.backward returns None for an input, which leaves {wording.names(unreached)} unchanged",
                at=call.backward_at,
                fix="return a gradient for that input, or freeze these parameters",
                related=_related(call),
                parameters=unreached,
                details=[f"an optimizer holds these parameters, and they have had no gradient in {UPDATES} updates"],
                evidence={"function": call.name, "parameters": len(unreached)},
            )

    def _report_ignored(self, call: CustomCall) -> None:
        self.report(
            Severity.ERROR,
            f"{call.name}.backward ignores the gradient that it is given",
            at=call.backward_at,
            fix="multiply the local derivative by the incoming gradient, as the chain rule requires",
            related=_related(call),
            details=[
                "the returned gradient is not computed from the incoming gradient, which is not all ones, "
                "so every sign, weight and mean between this Function and the loss is lost"
            ],
            evidence={"function": call.name},
        )


def _related(call: CustomCall) -> Related:
    return [(call.returns_at, "the gradient is returned here"), (call.site, "the Function is applied here")]


def _use_of_incoming(tape: Tape, backward: CustomBackward) -> tuple[bool, bool]:
    """Return whether a backward uses the incoming gradient, and whether it deliberately clips or rounds it."""
    tainted = {value.storage for value in backward.incoming}
    escaped = modifies = False
    for operator in tape.operators[backward.operators.start : backward.operators.stop]:
        if operator.name.endswith("_like") or all(value.storage not in tainted for value in operator.inputs):
            escaped |= "empty" in operator.name or "." in operator.name  # A custom kernel may fill the result.
            continue
        escaped |= operator.name in ESCAPES
        modifies |= operator.name.rstrip("_") in _CLIPPERS | _COMPARISONS
        tainted.update(value.storage for value in operator.outputs)
    used = escaped or None in tainted or any(value.storage in tainted for value in backward.returned)
    return used, modifies
