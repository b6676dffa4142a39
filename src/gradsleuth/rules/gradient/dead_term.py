"""A term of the loss depends on the model and carries no gradient.

It changes the number that is logged and nothing else, so the penalty or auxiliary goal is never pursued.
Stop-gradients inside a live term, and sums that add and subtract the same value, are left alone.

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

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import terms
from gradsleuth.analysis.graph.flow import ESCAPES, UNSEEN, Cut, CutKind, Flow
from gradsleuth.analysis.graph.terms import Term
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

TAPES = 2  # For a cut that the tape shows.
GUESSED_TAPES = 3  # For a number that passed through Python: any two points lie on a line.
MAX_CUTS = 16  # Behind one term. A penalty over all parameters has one for each.
TOLERANCE = 1e-3  # Relative. Far above float32 rounding, and far below chance.


@dataclass
class _Series:
    """A number that enters the loss from Python, and what left PyTorch before it, by line, on each tape."""

    numbers: list[float] = field(default_factory=list)
    escaped: list[dict[Site | None, float]] = field(default_factory=list)


class DeadTerm(Rule):
    name = "gradient/dead-term"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("gradient/always-zero", "gradient/unused-parameters")
    needs_tapes = GUESSED_TAPES

    def start(self) -> None:
        self._seen: BoundedDict[Site | None, int] = BoundedDict(int)
        self._series: BoundedDict[tuple[Site | None, int], _Series] = BoundedDict(_Series)

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        roots = flow.tape.roots
        if len(roots) != 1 or not terms.is_scalar(roots[0]) or not flow.live_of(roots[0]):
            return
        parts = [term for term in terms.split(flow, roots[0]) if term.added_by is not None]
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
                if self._balances(flow, term, live_ends):
                    return
                cuts = list(itertools.islice(flow.cuts([term.value]), MAX_CUTS))
                shared = any(self._is_shared(flow, cut, feeding_live) for cut, _ in cuts)
                if cuts and not shared and not terms.is_muted(flow, term) and not _has_mirror(flow, term, live_ends):
                    found.setdefault(cuts[0][0].site, (cuts[0][0], term, cuts[0][1]))
            elif term.added_by is not None and not term.muted:
                places[term.added_by.site] += 1
                self._follow_number(flow, term, term.added_by, places[term.added_by.site])
        for site, (cut, term, hidden) in found.items():
            self._seen[site] += 1
            if self._seen[site] == TAPES:
                self._report(flow, cut, term, flow.parameters(hidden))

    def _balances(self, flow: Flow, term: Term, live_ends: set[int]) -> bool:
        """`a + (b - a).detach()` shows one value and trains on another, on purpose."""
        return term.value is not None and not live_ends.isdisjoint(flow.behind(flow.producers(term.value)))

    def _is_shared(self, flow: Flow, cut: Cut, feeding_live: set[int]) -> bool:
        """A target that a live term also uses makes this a constant of that term, as in a hand-written KL."""
        if cut.index in feeding_live:
            return cut.kind is not CutKind.DISCRETE
        sources = set(flow.parents[cut.index])
        return bool(sources) and any(
            flow.operators[index].name == "detach" and not sources.isdisjoint(flow.parents[index])
            for index in feeding_live
        )

    def _follow_number(self, flow: Flow, term: Term, added_by: Operator, position: int) -> None:
        number, entry = term.number, added_by
        if term.value is not None:
            behind = flow.behind(flow.producers(term.value))
            entries = [index for index in behind if flow.operators[index].name == "lift_fresh"]
            if not entries:
                return
            entry = flow.operators[max(entries)]
            number = next(iter(flow.operators[max(behind)].values), None)
        earlier = flow.operators[: entry.index]
        escapes = [o for o in earlier if o.name in ESCAPES and flow.depends.get(o.index)]
        if number is None or not escapes:
            return
        escaped: dict[Site | None, float] = {}
        for escape in escapes:
            escaped[escape.site] = escaped.get(escape.site, 0.0) + sum(escape.values)
        series = self._series[added_by.site, position]
        series.numbers = [*series.numbers[1 - GUESSED_TAPES :], number]
        series.escaped = [*series.escaped[1 - GUESSED_TAPES :], escaped]
        if len(set(series.numbers)) < GUESSED_TAPES:
            return
        first_use = next((o.index for o in earlier if o.sequence is not None and o.index in flow.feeding), 0)
        for escape in reversed(escapes):
            sums = [each.get(escape.site, math.nan) for each in series.escaped]
            is_array = not escape.values and escape.name != "_local_scalar_dense"
            if _is_proportional(series.numbers, sums) or (is_array and escape.index > first_use):
                if escape.index > first_use or not flow.producers(escape.inputs[0]):
                    cut = Cut(CutKind.ESCAPE, escape.index, escape.name, escape.site, entry.site)
                    if not self.has_reported(cut.site):
                        self._report(flow, cut, term, flow.parameters(flow.depends[escape.index] & ~UNSEEN))
                return

    def _report(self, flow: Flow, cut: Cut, term: Term, parameters: list[Parameter]) -> None:
        index = flow.producer(term.value) if term.value is not None else None
        value = term.number if index is None else next(iter(flow.operators[index].values), None)
        self.report(
            Severity.WARNING,
            f"{wording.culprit(cut)} leaves a term of the loss without a gradient",
            at=cut.site,
            fix=wording.REPAIRS[cut.kind],
            related=[
                (cut.used_at, "the values go on without a graph"),
                (term.added_by.site if term.added_by else None, "it is added to the loss as a constant"),
            ],
            parameters=parameters,
            details=[
                f"the term is {wording.figure(value)} on step {flow.tape.step}, "
                f"and is computed from {wording.names(parameters)}"
            ],
            evidence={"operator": cut.name, "term": value},
        )


def _has_mirror(flow: Flow, term: Term, live_ends: set[int]) -> bool:
    """`f(a.detach(), b)` beside `f(a, b.detach())`, as in a VQ-VAE whose codebook learns by other means."""

    def operands(index: int | None) -> tuple[str, set[int | None]]:
        while index is not None and len(flow.operators[index].inputs) == 1 and flow.parents[index]:
            index = flow.parents[index][0]
        operator = flow.operators[index] if index is not None else None
        return (operator.name, {value.storage for value in operator.inputs}) if operator else ("", set())

    own = operands(flow.producer(term.value) if term.value is not None else None)
    return len(own[1]) == 2 and any(operands(index) == own for index in live_ends)


def _is_proportional(numbers: list[float], sources: list[float]) -> bool:
    """Whether the numbers are a fixed multiple of their sources, with or without a fixed offset."""
    if len(set(sources)) < len(sources):
        return False
    slopes = [(numbers[i] - numbers[0]) / (sources[i] - sources[0]) for i in range(1, len(numbers))]
    ratios = [number / source if source else math.nan for number, source in zip(numbers, sources, strict=True)]
    return any(all(math.isclose(each[0], other, rel_tol=TOLERANCE) for other in each) for each in (slopes, ratios))
