"""A loss term is computed with its graph, and is never backpropagated.

Either a total is computed and `backward()` is called on only a part of it, or a term is left out that is the only
source of gradients for some parameters. Metrics that are only logged are not reported, and neither are totals of
losses that each have their own `backward()`.

A total may itself be only for the log. The finding is therefore a note if the extra term is another score of the
model's output, and either has no weight, or compares that output with the same targets in a total that is read.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        total = loss + 0.01 * model[0].weight.abs().sum()
        loss.backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        total = loss + 0.01 * model[0].weight.abs().sum()
        total.backward()
        optimizer.step()
"""

from dataclasses import dataclass

from gradsleuth.analysis.code import source
from gradsleuth.analysis.graph import paths, terms
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.facts.measurements import MeasuredBackward, SamplingGap
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, Rule, Severity, Site, on
from gradsleuth.rules.gradient.cuts import scalar_loss

ITERATIONS = 3  # A term must go unused for this many iterations of the training loop.
_CONSTANT_FACTORS = frozenset({"mul", "mul_", "div", "div_", "neg", "_to_copy"})
_L2_PENALTY = frozenset({"pow", "mul", "sum", "add", "add_", "stack"})


@dataclass
class _Candidate:
    term: Operator
    backward_at: Site | None
    parameters: list[Parameter]
    in_total: bool
    may_be_a_metric: bool
    """The term is another score of the model's output, with no weight."""
    metric_if_read: bool
    """The term scores the model's output against the same targets as the loss does."""


class UnusedTerm(Rule):
    name = "gradient/unused-term"
    examines = "loss"
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("gradient/unused-parameters",)
    needs_tapes = ITERATIONS

    def start(self) -> None:
        self._pending: dict[Site | None, _Candidate] = {}
        self._iterations: BoundedDict[Site | None, int] = BoundedDict(int)
        self._known_used: BoundedDict[Site | None, bool] = BoundedDict(bool)
        self._blamed: BoundedDict[Site | None, list[Parameter]] = BoundedDict(list)
        self._read: BoundedDict[Site | None, bool] = BoundedDict(bool)
        self._totals: dict[int | None, Site | None] = {}
        """The lines of the previous tape's unused totals, by graph node."""
        self._nodes: set[int] = set()

    @on(SamplingGap)
    def on_sampling_gap(self, _: SamplingGap) -> None:
        self._pending.clear()

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self._nodes = fact.nodes
        for site, parameters in self._blamed.items():
            if not fact.written.isdisjoint(parameters):
                self._mark_used(site)
        for site, candidate in list(self._pending.items()):
            if candidate.term.sequence in fact.nodes:
                self._mark_used(site)
            elif fact.site == candidate.backward_at:  # The next iteration has reached the same backward().
                del self._pending[site]
                self._iterations[site] += 1
                if self._iterations[site] == ITERATIONS:
                    self._report(site, candidate)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        root = scalar_loss(self, flow)
        if root is None or flow.tape.refused:
            return
        totals, self._totals = self._totals, {}
        for value in (value for operator in flow.forward for value in operator.inputs) if totals else ():
            if value.node in totals:
                self._read[totals[value.node]] = True
        loss = _unscaled(flow, flow.producer(root))
        untrained = filter(self.run.histories.is_untrained, flow.parameters(-1))
        unreached = flow.mask(p for p in untrained if p.optimizers and not self.run.histories[p].passes)
        for operator in flow.forward:
            if operator.name in terms.SUMS and operator.sequence in self._nodes and self.has_reported(operator.site):
                self._mark_used(operator.site)  # A later phase does train on the total.
            if not self._is_unused_scalar(flow, operator):
                continue
            if operator.name in terms.SUMS and len(operator.inputs) == 2:
                first, second = (flow.producer(value) for value in operator.inputs)
                for part, extra in ((first, second), (second, first)):
                    if extra is not None and part is not None and _unscaled(flow, part) == loss:
                        self._consider(flow, operator, flow.operators[extra], flow.live[extra], in_total=True)
            elif flow.live[operator.index] & unreached and (
                "loss" in operator.name or "cross_entropy" in operator.name
            ):
                self._consider(flow, operator, operator, flow.live[operator.index] & unreached, in_total=False)

    def _is_unused_scalar(self, flow: Flow, operator: Operator) -> bool:
        scalar = bool(operator.outputs) and not operator.outputs[0].shape and operator.name != "detach"
        return scalar and bool(flow.live[operator.index]) and operator.sequence not in self._nodes

    def _consider(self, flow: Flow, at: Operator, term: Operator, mask: int, *, in_total: bool) -> None:
        parameters = [parameter for parameter in flow.parameters(mask) if parameter.optimizers]
        core = _unscaled(flow, term.index)
        if core is None or not parameters or self._known_used[at.site] or 0 in term.numbers or term.values == (0.0,):
            return
        operator_names = {flow.operators[index].name for index in flow.behind([core])}
        if operator_names <= _L2_PENALTY and all(optimizer.decays for p in parameters for optimizer in p.optimizers):
            return  # Weight decay already applies this penalty, and the total only shows the whole objective.
        if not self._is_unused_scalar(flow, flow.operators[core]):
            return
        own = flow.behind([core]) - flow.feeding
        scores_output = in_total and _scores_the_output(flow, own)
        self._read[at.site] |= bool(flow.readers[at.index])
        self._totals[at.sequence] = at.site
        self._pending[at.site] = _Candidate(
            flow.operators[core],
            flow.tape.site,
            parameters,
            in_total,
            may_be_a_metric=scores_output and core == term.index,
            metric_if_read=scores_output and _shares_targets(flow, own),
        )

    def _mark_used(self, site: Site | None) -> None:
        self._pending.pop(site, None)
        self._known_used[site] = True
        self.withdraw(site)

    def _report(self, site: Site | None, candidate: _Candidate) -> None:
        parameters, value = candidate.parameters, next(iter(candidate.term.values), None)
        if candidate.in_total:
            message = "this total is never backpropagated: backward() runs on only one of its terms"
            effect = f"would send gradients to {wording.names(parameters)}"
        else:
            if any(self.run.histories[parameter].passes for parameter in parameters):
                return
            self._blamed[site] = parameters
            message = f"this loss is never backpropagated, and {wording.names(parameters)} learn from no other loss"
            effect = "is the only source of gradients for these parameters"
        logged = candidate.may_be_a_metric or (candidate.metric_if_read and self._read[site])
        self.report(
            Severity.NOTE if logged or source.is_an_alternative(site) else Severity.WARNING,
            message,
            at=site,
            fix="call backward() on a sum that includes the term; if it is only for logging, detach it",
            related=[
                (candidate.backward_at, "this backward pass leaves the term out"),
                (candidate.term.site, "the term is computed here"),
            ],
            parameters=parameters,
            details=[f"the missing term is {wording.figure(value)}, and {effect}"],
            evidence={"term": value, "rounds": ITERATIONS},
        )


def _scores_the_output(flow: Flow, own: set[int]) -> bool:
    """Return whether these operators reach parameters only through the last layers that the loss is computed from."""
    live = [value for index in own for value in flow.operators[index].inputs if flow.live_of(value)]
    layers = [operator.index for operator in flow.path if operator.name in LAYERS]
    hidden = flow.behind(parent for index in layers for parent in flow.parents[index])
    return all(flow.producers(value) and hidden.isdisjoint(flow.producers(value)) for value in live)


def _shares_targets(flow: Flow, own: set[int]) -> bool:
    """Return whether these operators read a tensor without a graph that the loss also reads after its last layers."""

    def constants(indices: set[int]) -> set[int | None]:
        values = (paths.base(flow, value) for index in indices for value in flow.operators[index].inputs)
        return {value.storage for value in values if not flow.depends_of(value) and not terms.is_scalar(value)}

    return not constants(own).isdisjoint(constants(flow.head))


def _unscaled(flow: Flow, index: int | None) -> int | None:
    """Return the operator behind any constant factors, such as a weight, an accumulation count or a loss scale."""
    while index is not None and flow.operators[index].name in _CONSTANT_FACTORS:
        live = [value for value in flow.operators[index].inputs if flow.live_of(value)]
        if len(live) != 1 or not terms.is_scalar(live[0]):
            break
        index = flow.producer(live[0])
    return index
