"""A term of the loss depends on the model and carries no gradient.

Such a term changes the logged loss and nothing else, so the penalty or auxiliary objective is never optimised. A
stop-gradient inside a term that still has a gradient is not reported, and neither is a sum that adds and subtracts
the same value.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        penalty = model[0].weight.data.abs().sum()
        (loss_fn(model(x), y) + 0.01 * penalty).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        penalty = model[0].weight.abs().sum()
        (loss_fn(model(x), y) + 0.01 * penalty).backward()
        optimizer.step()
"""

import itertools
import math
from collections import Counter

from gradsleuth.analysis.graph import terms
from gradsleuth.analysis.graph.flow import Cut, CutKind, Flow
from gradsleuth.analysis.graph.terms import Term
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, PlotKind, Rule, Severity, Site, on
from gradsleuth.rules.gradient.cuts import scalar_loss, use_of

TAPES = 2  # A cut that the tape shows directly is reported once this many tapes have shown it.
INFERRED_TAPES = 3  # Tapes needed to match a number that passed through Python, since any two points lie on a line.
MAX_CUTS = 16  # Cuts examined for one term. A penalty over all parameters has one cut for each parameter.
TOLERANCE = 1e-3  # This relative tolerance is far above float32 rounding, and far too tight to be met by chance.

# For each recent tape, a Python number added to the loss, and the sums that left PyTorch before it, by line.
_NumberHistory = list[tuple[float, dict[Site | None, float]]]


class DeadTerm(Rule):
    name = "gradient/dead-term"
    examines = "loss"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("gradient/always-zero", "gradient/unused-parameters")
    needs_tapes = INFERRED_TAPES

    def start(self) -> None:
        self._tape_counts: BoundedDict[Site | None, int] = BoundedDict(int)
        self._histories: BoundedDict[tuple[Site | None, int], _NumberHistory] = BoundedDict(list)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        loss = scalar_loss(self, flow)
        if loss is None or not flow.live_of(loss):
            return
        parts = [term for term in terms.split(flow, loss) if term.added_by is not None]
        live = [term.value for term in parts if term.value is not None and flow.live_of(term.value)]
        dead = [term for term in parts if term.value is None or not flow.live_of(term.value)]
        if not dead or not live:
            return
        live_ends = {index for value in live for index in flow.producers(value)}
        feeding_live = flow.behind(live_ends)
        places: Counter[Site | None] = Counter()
        found: dict[Site | None, tuple[Cut, Term, int]] = {}
        for term in dead:
            if term.value is not None and flow.depends_of(term.value):
                if not live_ends.isdisjoint(flow.behind(flow.producers(term.value))):
                    return  # `a + (b - a).detach()` deliberately logs one value and trains on another.
                cuts = list(itertools.islice(flow.cuts([term.value]), MAX_CUTS))
                shared = any(self._is_shared(flow, cut, feeding_live) for cut, _ in cuts)
                if cuts and not (shared or terms.is_muted(flow, term) or _has_counterpart(flow, term, live_ends)):
                    found.setdefault(cuts[0][0].site, (cuts[0][0], term, cuts[0][1]))
            elif term.added_by is not None and not term.muted:
                places[term.added_by.site] += 1
                self._follow_number(flow, term, term.added_by, places[term.added_by.site])
        for site, (cut, term, cut_off) in found.items():
            self._tape_counts[site] += 1
            if self._tape_counts[site] == TAPES:
                self._report(flow, cut, term, flow.parameters(cut_off))

    def _is_shared(self, flow: Flow, cut: Cut, feeding_live: set[int]) -> bool:
        """Return whether a live term also uses the cut value. The dead term is then a constant, as in a manual KL."""
        if cut.index in feeding_live:
            return cut.kind is not CutKind.DISCRETE
        sources = set(flow.parents[cut.index])
        detaches = (index for index in feeding_live if flow.operators[index].name == "detach")
        return any(not sources.isdisjoint(flow.parents[index]) for index in detaches)

    def _follow_number(self, flow: Flow, term: Term, added_by: Operator, position: int) -> None:
        """Report a number in the loss that, over several tapes, follows a value that the model sent out of PyTorch."""
        number, entry = term.number, added_by
        if term.value is not None:
            behind = flow.behind(flow.producers(term.value))
            if (last_entry := flow.last_entry(behind)) is None:
                return
            number, entry = next(iter(flow.operators[max(behind)].values), None), last_entry
        escapes = flow.escapes_before(entry)
        if number is None or not escapes:
            return
        escaped: dict[Site | None, float] = {}
        for escape in escapes:
            escaped[escape.site] = escaped.get(escape.site, 0.0) + sum(escape.values)
        history = self._histories[added_by.site, position]
        history[:] = [*history[1 - INFERRED_TAPES :], (number, escaped)]
        numbers = [each for each, _ in history]
        if len(set(numbers)) < INFERRED_TAPES:
            return
        first_use = next((o.index for o in flow.path if o.index < entry.index and o.sequence is not None), 0)
        for escape in reversed(escapes):
            sums = [each.get(escape.site, math.nan) for _, each in history]
            is_array = not escape.values and escape.name != "_local_scalar_dense"
            if _is_proportional(numbers, sums) or (is_array and escape.index > first_use):
                from_this_pass = escape.index > first_use or not flow.producers(escape.inputs[0])
                if from_this_pass and not self.has_reported(escape.site):
                    cut = Cut(CutKind.ESCAPE, escape.index, escape.name, escape.site, entry.site)
                    self._report(flow, cut, term, flow.parameters(flow.depends[escape.index]))
                return

    def _report(self, flow: Flow, cut: Cut, term: Term, parameters: list[Parameter]) -> None:
        added_at = term.added_by.site if term.added_by else None
        index = term.producer(flow)
        value = term.number if index is None else next(iter(flow.operators[index].values), None)
        self.report(
            Severity.WARNING,
            f"{wording.describe_cut(cut)} leaves a term of the loss without a gradient",
            at=cut.site,
            fix=wording.CUT_FIXES[cut.kind],
            related=[use_of(cut), (added_at, "the term is added to the loss as a constant")],
            parameters=parameters,
            details=[
                f"the term is {wording.figure(value)} on step {flow.tape.step}, "
                f"and is computed from {wording.names(parameters)}"
            ],
            evidence={"operator": cut.name, "term": value},
        )


def _has_counterpart(flow: Flow, term: Term, live_ends: set[int]) -> bool:
    """Return whether `f(a.detach(), b)` has a live `f(a, b.detach())`, as in a VQ-VAE with an EMA codebook."""

    def operands(index: int | None) -> tuple[str, set[int | None]]:
        while index is not None and len(flow.operators[index].inputs) == 1 and flow.parents[index]:
            index = flow.parents[index][0]
        operator = flow.operators[index] if index is not None else None
        return (operator.name, {value.storage for value in operator.inputs}) if operator else ("", set())

    own = operands(term.producer(flow))
    return len(own[1]) == 2 and any(operands(index) == own for index in live_ends)


def _is_proportional(numbers: list[float], sources: list[float]) -> bool:
    """Return whether the numbers are a fixed multiple of their sources, with or without a fixed offset."""
    if len(set(sources)) < len(sources):
        return False
    slopes = [(numbers[i] - numbers[0]) / (sources[i] - sources[0]) for i in range(1, len(numbers))]
    ratios = [number / source if source else math.nan for number, source in zip(numbers, sources, strict=True)]
    return any(all(math.isclose(each[0], other, rel_tol=TOLERANCE) for other in each) for each in (slopes, ratios))
