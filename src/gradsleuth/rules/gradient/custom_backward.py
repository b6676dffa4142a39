"""A custom `autograd.Function` returns a gradient that is not the derivative of its forward.

gradsleuth runs the Function's forward again on copies, with autograd on, and compares the two gradients. If they
differ, it also runs the backward again on a gradient that is too small to be clipped, so that clipping neither draws
a finding nor hides one.

Nothing is reported if the forward is the identity, as in gradient reversal, or where the forward is piecewise
constant, as under a straight-through estimator or a spiking surrogate. A difference that a known technique would
also cause is a note: a positive weight on each row as in centre loss, a limit on a few steep slopes, a normalised
gradient, or an error below 15%. A gradient with the wrong sign is a warning.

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

from dataclasses import dataclass, field

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import ESCAPES, Flow
from gradsleuth.facts.requests import AuditBackward, BackwardAudit, GradientMismatch, Technique
from gradsleuth.facts.tape import EMPTY, KERNEL, CustomBackward, CustomCall, Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, Related, Rule, Severity, Site, on

UPDATES = 3  # A parameter must miss its gradient for this many updates, as in the rules for a cut graph.
AUDITS = 2  # This many comparisons must disagree before a backward is reported.

_TECHNIQUES = {
    Technique.APPROXIMATION: "the error is small enough for a deliberate approximation",
    Technique.STRAIGHT_THROUGH: "it passes the incoming gradient on unchanged, as a straight-through estimator does",
    Technique.SURROGATE: "the forward has jumps, for which a surrogate gradient is usual",
    Technique.ROW_WEIGHTS: "each row is the true gradient times a positive weight, as in centre loss",
    Technique.LIMITED_SLOPE: "most elements are right and the others are smaller, as under a limit on the slope",
    Technique.NORMALISATION: "it is not linear in the incoming gradient, as when that is normalised or rounded",
    Technique.SPARE_ARGUMENT: "the forward takes an argument that only the backward can be meant to use",
    Technique.UNKNOWN: "the backward could not be run again, to see whether it clips the gradient or adds noise",
}


@dataclass
class _Function:
    """What the audits of one backward have shown."""

    parameters: list[Parameter] = field(default_factory=list)
    """The parameters whose gradients pass through it."""
    mismatches: int = 0
    unexplained: int = 0
    """How many of the mismatches fit no technique."""
    is_wrong: bool = False
    has_jumps: bool = False
    """The forward is discontinuous. That takes many replays to find, so it is not audited again."""


class CustomBackwardWrong(Rule):
    name = "gradient/custom-backward"
    examines = "call of a custom backward"
    if_absent = "the program defines no autograd.Function that its training goes through"
    framework_settings = (FrameworkSetting.LOSS,)
    explains = (
        "numerics/born-in-backward",
        "numerics/divergence",
        "model/dead-layer",
        "gradient/exploding",
        "gradient/vanishing",
        "gradient/always-zero",
        "gradient/no-gradient",
        "gradient/unused-parameters",
    )
    needs_tapes = AUDITS

    def start(self) -> None:
        self._functions: BoundedDict[Site | None, _Function] = BoundedDict(_Function)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        nodes = flow.tape.nodes
        if not any(n.parameter and n.parameter.training and self.run.is_trained(n.parameter) for n in nodes):
            for call in (backward.call for backward in flow.tape.custom_backwards):
                reason = "ran only with the model in eval mode or frozen, where saliency methods change it on purpose"
                self.decline(f"{call.name}.backward {reason}", call.backward_at)
            return
        edges: dict[Site, list[int]] = {}
        for node in nodes:
            if node.call is not None and node.call.backward_at is not None:
                edges.setdefault(node.call.backward_at, []).extend(edge for edge in node.edges if edge is not None)
                self._check_missing_gradient(node.call, graph.parameters_behind(nodes, graph.blocked_edges(node)))
        for site, inputs in edges.items():
            self._functions[site].parameters = graph.parameters_behind(nodes, inputs)
        for backward in flow.tape.custom_backwards:
            call, function = backward.call, self._functions[backward.call.backward_at]
            if function.is_wrong:
                continue
            operators = flow.operators[backward.operators.start : backward.operators.stop]
            if not backward.returned or _only_recomputes(operators, backward):
                self.examined(call.backward_at)
            elif not (
                backward.incoming_all_ones or _uses_incoming(operators, backward) or _may_run_kernel(flow, backward)
            ):
                self._report_ignored(call)
            elif not function.has_jumps:
                self.send(AuditBackward(call))

    @on(BackwardAudit)
    def on_backward_audit(self, audit: BackwardAudit) -> None:
        call, worst, function = audit.call, audit.worst, self._functions[audit.call.backward_at]
        if worst is None and audit.skip_reason:
            self.decline(f"{call.name}: {audit.skip_reason}; test it with torch.autograd.gradcheck", call.backward_at)
        elif worst is None or worst.technique is Technique.QUANTISER:
            function.has_jumps |= worst is not None
            self.examined(call.backward_at)
        elif not function.is_wrong:
            self.decline(f"{call.name}: only one call could be compared; train for more steps", call.backward_at)
            function.mismatches += 1
            function.unexplained += worst.technique is None
            if function.unexplained >= AUDITS or (worst.technique is not None and function.mismatches >= AUDITS):
                function.is_wrong, function.has_jumps = worst.technique is None, worst.technique is Technique.SURROGATE
                self._report_mismatch(call, worst, function.parameters)

    def _report_mismatch(self, call: CustomCall, worst: GradientMismatch, parameters: list[Parameter]) -> None:
        if abs(worst.cosine) > 0.9999:
            comparison = f"the result is the true gradient times {wording.figure(worst.ratio * worst.cosine)}"
        else:
            comparison = f"the cosine is {worst.cosine:.2f}, and the ratio of norms is {wording.figure(worst.ratio)}"
        details = [f"compared with autograd's derivative of the same forward: {comparison}"]
        how = "has the wrong sign" if worst.cosine < -0.9999 else f"is off by {worst.error:.0%}"
        fix = "correct the formula, and confirm it with torch.autograd.gradcheck in float64"
        if worst.technique is not None:
            how, fix = f"differs from the true derivative by {worst.error:.0%}", f"unless that is meant, {fix}"
            details.append(_TECHNIQUES[worst.technique])
        self.report(
            Severity.WARNING if worst.technique is None else Severity.NOTE,
            f"{call.name}.backward {how} for tensor argument {worst.argument + 1}",
            at=call.backward_at,
            fix=fix,
            related=_related(call),
            parameters=parameters,
            details=details,
            evidence={"error": worst.error, "cosine": worst.cosine, "ratio": worst.ratio},
        )

    def _check_missing_gradient(self, call: CustomCall, behind: list[Parameter]) -> None:
        histories = {parameter: self.run.histories[parameter] for parameter in behind}
        unreached = [p for p, h in histories.items() if h.updates >= UPDATES and not (h.passes or h.nonzero or h.moved)]
        if unreached and not self._functions[call.backward_at].is_wrong:
            self._functions[call.backward_at].is_wrong = True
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
        function = self._functions[call.backward_at]
        function.is_wrong = True
        self.report(
            Severity.ERROR,
            f"{call.name}.backward ignores the gradient that it is given",
            at=call.backward_at,
            fix="multiply the local derivative by the incoming gradient, as the chain rule requires",
            related=_related(call),
            parameters=function.parameters,
            details=[
                "the returned gradient is not computed from the incoming gradient, which is not all ones, "
                "so every sign, weight and mean between this Function and the loss is lost"
            ],
            evidence={"function": call.name},
        )


def _related(call: CustomCall) -> Related:
    return [(call.returns_at, "the gradient is returned here"), (call.site, "the Function is applied here")]


def _only_recomputes(operators: list[Operator], backward: CustomBackward) -> bool:
    """Return whether a backward leaves its result to autograd, as a checkpoint does with a pass of its own."""
    computing = [operator for operator in operators if not operator.is_view and operator.name != "detach"]
    given = {value.storage for value in backward.incoming}
    own = [each for each in computing if each.sequence == backward.call.sequence]
    nested = len(own) < len(computing) and computing[-1].sequence != backward.call.sequence
    return nested and not any(value.storage in given for each in own for value in each.inputs)


def _may_run_kernel(flow: Flow, backward: CustomBackward) -> bool:
    """Return whether a kernel may have computed the gradients, in a fresh buffer or as the forward's kernel did."""
    if any(each.call is backward.call and each.name in (KERNEL, EMPTY) for each in flow.forward):
        return True
    unwritten = (value.storage for value in backward.returned if value.writer is None and value.storage is not None)
    makers = (flow.tape.storages[storage].allocated_by for storage in unwritten)
    return any("zeros" in flow.operators[index].name for index in makers if index in backward.operators and index)


def _uses_incoming(operators: list[Operator], backward: CustomBackward) -> bool:
    tainted = {value.storage for value in backward.incoming}
    escaped = False
    for operator in operators:
        if operator.name.endswith("_like") or all(value.storage not in tainted for value in operator.inputs):
            escaped |= "empty" in operator.name or "." in operator.name  # A custom kernel may fill the result.
            continue
        escaped |= operator.name in ESCAPES
        tainted.update(value.storage for value in operator.outputs)
    return escaped or None in tainted or any(value.storage in tainted for value in backward.returned)
