"""The loss, or a term of it, stays at one value while the weights move.

The usual cause is a reference model that is the trained model itself. In DPO the margin is then zero, the loss stays at
ln 2 = 0.6931, and nothing restrains the policy. The rule finds the subtraction whose sides are equal, and the line that
makes the reference. A term that is then zero, such as a KL penalty, is a note unless one module has two names.

Without such a subtraction, the rule reports a whole loss that has the same value on many different batches. It leaves
alone a loss of zero, a custom `autograd.Function`, and a result minus its own `detach()`, as in on-policy GRPO.

Bad:

    def margin(net, x, y):
        scores = net(x).log_softmax(1)
        return scores.gather(1, y[:, None]) - scores.gather(1, (y[:, None] + 1) % 3)

    reference = model
    for x, y in batches:
        with torch.no_grad():
            before = margin(reference, x, y)
        optimizer.zero_grad()
        nn.functional.softplus(before - margin(model, x, y)).mean().backward()
        optimizer.step()

Good:

    def margin(net, x, y):
        scores = net(x).log_softmax(1)
        return scores.gather(1, y[:, None]) - scores.gather(1, (y[:, None] + 1) % 3)

    reference = copy.deepcopy(model)
    for x, y in batches:
        with torch.no_grad():
            before = margin(reference, x, y)
        optimizer.zero_grad()
        nn.functional.softplus(before - margin(model, x, y)).mean().backward()
        optimizer.step()
"""

import ast
import math
from dataclasses import dataclass, field

from gradsleuth.analysis.code import source
from gradsleuth.analysis.graph import references
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.graph.references import ROUNDING, ReferencePair
from gradsleuth.analysis.loop.model_groups import NewModel
from gradsleuth.facts.data.batches import TrainingBatch
from gradsleuth.facts.loop import Backward, LateLoss, LateLosses
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.tape import Extent, Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, PlotKind, Rule, Severity, Site, on

UPDATES = 2  # A reference that is computed from the trained weights is reported after this many updates.
# Any other reference starts as an exact copy, and a warm-up may keep the model that close for this many updates.
COPY_UPDATES = 30
STEPS = 48  # Without a known cause, a loss must keep its value for this many steps.
MIN_BATCHES = 8  # It must also keep it on this many different batches.
ZERO = 1e-5  # A value below this is zero, apart from rounding.


@dataclass
class _Equality:
    """A result of the model that equalled its reference on every tape so far."""

    since: int
    """The number of updates at the first of those tapes."""
    same_weights: bool
    """Whether the reference is computed from the trained parameters."""
    has_gradient: bool
    parameters: list[Parameter]
    term: Extent
    compared_at: Site | None
    called_at: Site | None
    alias_at: Site | None

    @property
    def due(self) -> int:
        return self.since + (UPDATES if self.same_weights else COPY_UPDATES)


@dataclass
class _Line:
    """What is known of the loss of one line that calls backward."""

    loss: float | None = None
    steps: int = 0
    varies: bool = False
    batches: set[int] = field(default_factory=set)
    parameters: list[Parameter] = field(default_factory=list)
    is_surrogate: bool = False
    """Whether the loss's value need have nothing to do with its gradient."""
    equality: _Equality | None = None
    has_differed: bool = False
    has_asked_for_tape: bool = False
    reported_at: Site | None = None


class Constant(Rule):
    name = "loss/constant"
    examines = "loss"
    if_absent = "no loss is a single number"
    symptom_of = ("update/copy-shares-weights", "loss/softmax-axis")
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.LOSS,)

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, _Line] = BoundedDict(_Line)

    def why_not_checked(self) -> str | None:
        for site, line in self._lines.items():
            if line.steps > 1 and not (line.varies or line.is_surrogate) and line.steps < STEPS:
                return f"the loss on {wording.line(site)} has not changed, in too few steps to judge; train for longer"
        return None

    @on(NewModel)
    def on_new_model(self, _: NewModel) -> None:
        self._lines.clear()

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        line = self._lines[fact.site]
        if not line.varies and len(line.batches) < MIN_BATCHES:
            line.batches.add(hash(tuple(batch.digest for batch in fact.batches)))

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        line = self._add_loss(fact)
        if line.equality is None or line.reported_at is not None or self.run.updates < line.equality.due:
            return
        if not line.varies and line.steps > line.equality.due - line.equality.since:
            self._report_reference(line, line.equality)
        elif not line.has_asked_for_tape:
            line.has_asked_for_tape = True
            self.send(MeasureMore(deep=True))

    @on(LateLosses)
    def on_late_losses(self, fact: LateLosses) -> None:
        for each in fact.losses:
            self._add_loss(each)

    def _add_loss(self, fact: Backward | LateLoss) -> _Line:
        line = self._lines[fact.site]
        if line.varies or fact.loss is None:
            return line
        line.loss, line.steps = fact.loss if line.loss is None else line.loss, line.steps + 1
        line.varies = not math.isclose(fact.loss, line.loss, rel_tol=ROUNDING)
        self.examined(count=line.steps == 2)
        if line.varies:
            self._take_back(line)
        elif line.steps == STEPS and line.equality is None and abs(line.loss) > ZERO and not line.is_surrogate:
            self._report_loss(fact.site, line, line.loss)
        return line

    def _take_back(self, line: _Line) -> None:
        if line.reported_at is not None:
            self.withdraw(line.reported_at)
            line.reported_at = None

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        line = self._lines[flow.tape.site]
        if not line.varies:
            line.parameters = [p for root in flow.tape.roots for p in flow.parameters(flow.live_of(root))]
            head = (flow.operators[index] for index in flow.head)
            line.is_surrogate = any(each.call or (each.name == "detach" and flow.depends[each.index]) for each in head)
        if line.has_differed:
            return
        found = references.vanishing_term(flow)
        if found is None:
            if line.equality is not None:
                self._take_back(line)
            line.has_differed, line.equality = True, None
            return
        line.equality = line.equality or _describe(flow, *found, self.run.updates)
        if line.equality is not None and line.reported_at is None and self.run.updates >= line.equality.due:
            self._report_reference(line, line.equality)

    def _report_loss(self, site: Site | None, line: _Line, loss: float) -> None:
        # A gradient that is exactly zero has a rule of its own, which finds the operator.
        histories = (self.run.histories[parameter] for parameter in line.parameters)
        moved = [history for history in histories if history.moved and history.nonzero]
        if moved and len(line.batches) >= MIN_BATCHES:
            line.reported_at = site
            self.report(
                Severity.WARNING,
                f"the loss is {loss:.4g} on every batch, although the weights move",
                at=site,
                fix="find where the model cancels out of the loss, as in a sum of probabilities or a normalised output",
                parameters=line.parameters,
                details=[f"it kept that value for {STEPS} steps, while {len(moved)} parameter tensors moved"],
                evidence={"loss": loss, "steps": STEPS},
            )

    def _report_reference(self, line: _Line, equality: _Equality) -> None:
        if not any(self.run.histories[parameter].moved for parameter in equality.parameters):
            return
        cause = "is the trained model itself" if equality.same_weights else "gives exactly what the trained model gives"
        fix = "make the reference once, before the training, with copy.deepcopy(model).eval()"
        if equality.alias_at is None and equality.has_gradient:
            cause, fix = "equals the result that it is compared with", f"give the two sides different inputs, or {fix}"
        is_zero = equality.term.magnitude < ZERO
        effect = "a term of the loss is always 0" if is_zero else "a term of the loss cannot improve"
        if not (is_zero or line.varies or line.loss is None):
            effect = f"the loss stays at {line.loss:.4g}"
        line.reported_at = equality.alias_at or equality.called_at or equality.compared_at
        self.report(
            Severity.NOTE if is_zero and equality.alias_at is None else Severity.WARNING,
            f"the reference {cause}, so {effect}",
            at=line.reported_at,
            fix=fix,
            related=[
                (equality.called_at, "the reference is computed here"),
                (equality.compared_at, "this difference is always zero"),
            ],
            parameters=equality.parameters,
            details=[f"the two sides were still equal after {self.run.updates - equality.since} updates"],
            evidence={"term": equality.term.high, "same_weights": equality.same_weights},
        )


def _describe(flow: Flow, comparison: ReferencePair, last: Operator, updates: int) -> _Equality | None:
    live, term = flow.live_of(comparison.trained), last.outputs[0].extent if last.outputs else None
    same_weights = bool(flow.depends_of(comparison.reference) & live)
    if term is None or (term.magnitude < ZERO and not same_weights):
        return None  # The reference may be the policy that made an on-policy rollout.
    trained, fixed = (_stack(flow, each) for each in (comparison.trained, comparison.reference))
    return _Equality(
        updates,
        same_weights,
        bool(flow.live_of(comparison.reference)),
        flow.parameters(live),
        term,
        comparison.operator.site,
        next((each for each in fixed if each not in trained), None),
        _alias(flow) if same_weights else None,
    )


def _stack(flow: Flow, value: Value) -> tuple[Site, ...]:
    call = references.call_behind(flow, value)
    return call.batch.stack if call is not None and call.batch is not None else ()


def _alias(flow: Flow) -> Site | None:
    """Return the line that gives a second name to a module, if the step uses the module under both."""
    sites = {site for call in flow.tape.model_calls if call.batch is not None for site in call.batch.stack}
    calls = [call for site in sites for call in source.calls(site)]
    parts: list[ast.expr] = [part for call in calls for part in (call.func, *call.args)]
    names = {source.last_name(part) for part in parts}
    found = (each for file in sorted({site.file for site in sites}) for each in source.aliases(file))
    return next((site for alias, original, site in found if alias != original and {alias, original} <= names), None)
