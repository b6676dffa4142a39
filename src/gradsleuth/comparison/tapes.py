"""Walk two tapes of one step side by side, to the first difference that does not come from an earlier one."""

from __future__ import annotations

import math

from gradsleuth.comparison import blame, gaps, pairing, setups, wording
from gradsleuth.facts.comparison import ComparisonVerdict, Divergence, Stage
from gradsleuth.facts.run_trace import RunTrace, TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase

LEAST_GAP = 1e-4  # Of data or an argument: a thousand times the rounding of float32.
LEAST_COMPUTED_GAP = 1e-2  # Of a tensor for which PyTorch chose different operators, or that was drawn.
LEAST_LOSS_GAP = 4e-7  # A few last bits of a float32.
LEAP = 100  # Times the largest gap so far, at which a difference is a new one and not an old one grown.
SUSPECT_GAP = 0.1  # Of a result that rounding could explain, but seldom does.

_COPIES = frozenset({"_to_copy", "clone", "copy_"})


class TapeComparison:
    def __init__(self, trails: tuple[RunTrace, RunTrace], step: int, level: float, loss: float | None) -> None:
        """`level` is the largest gap between the losses before this step, and `loss` the gap on it."""
        self._trails, self._step, self._level = trails, step, level
        self._tapes = first, second = trails[0].tapes[step], trails[1].tapes[step]
        self.pairs = pairing.pair_operations(first, second)
        self.exact = len(self.pairs) == len(first) == len(second)
        self.suspect: Divergence | None = None
        """An operator whose results are far apart, and which cannot be blamed."""
        self.intruder: Divergence | None = None
        """The first operator in backward to be given a different tensor that no pair of operators made."""
        self.forward_exact = loss == 0
        self._paired = (set(self.pairs), set(self.pairs.values()))
        self._opening = pairing.opening_update(first)
        self._epsilon = gaps.product_epsilon(*trails)
        graph = [index for index, each in enumerate(first) if each.differentiated]
        roots = [index for index in graph if first[index].root] or [i for i in graph if first[i].phase is Phase.FORWARD]
        felt = loss is None or loss > LEAST_LOSS_GAP
        self._feeding = pairing.ancestors(first, roots if felt else (), through_weights=False)
        """The operators behind the loss. If that agrees, whatever differs in their inputs does not count."""
        updates = [index for index, each in enumerate(first) if pairing.is_update(each)]
        self._training = pairing.ancestors(first, graph + updates, through_weights=True)

    def parting(self) -> Divergence | None:
        for index, twin in sorted(self.pairs.items()):
            first, second = self._tapes[0][index], self._tapes[1][twin]
            when = self._when(index)
            found = self._inputs(when, first, second) if index in self._feeding else None
            found = found or (self._call(when, first, second) if index in self._training else None)
            if found is None and (mismatch := blame.mismatch(first, second, self._epsilon)):
                found = wording.arithmetic(when, first, second, mismatch)
            if found is not None:
                return found
            self._note(when, first, second)
        return None

    def lone_line(self) -> Divergence | None:
        """The first operator that trains in one run only, on a line that the other does not have."""
        for run, tape in enumerate(self._tapes):
            theirs = {pairing.text(each) for each in self._tapes[1 - run]}
            for index, each in enumerate(tape):
                trains = each.differentiated or pairing.is_update(each)
                if trains and index not in self._paired[run] and pairing.text(each) not in theirs:
                    message = f"only run {wording.RUNS[run]} has this line, which calls {wording.label(each)}"
                    parting = wording.at(
                        ComparisonVerdict.CODE, (self._step, Stage.FORWARD), (each, each), message, None
                    )
                    parting.places = (None, each.place) if run else (each.place, None)
                    return parting
        return None

    def _when(self, index: int) -> tuple[int, Stage]:
        phase = self._tapes[0][index].phase
        if self._step > 1 and (index < self._opening or phase is Phase.OPTIMIZER):
            return self._step - 1, Stage.OPTIMIZER
        return self._step, Stage[phase.name]

    def _is_new(self, gap: float | None, least: float, *operands: TracedTensor) -> bool:
        least = max(least, blame.EPSILONS * gaps.epsilon(each.dtype for each in operands))
        return gap is not None and gap > max(least, LEAP * self._level)

    def _inputs(self, when: tuple[int, Stage], first: TracedOperation, second: TracedOperation) -> Divergence | None:
        """Differences that come from outside the tape, or from operators that only one run called."""
        for a, b in zip(first.inputs, second.inputs, strict=True):
            if a.dtype != b.dtype and gaps.is_floating(a):
                message = f"{wording.label(first)} computes in {a.dtype} in A and in {b.dtype} in B"
                return wording.at(ComparisonVerdict.SETTINGS, when, (first, second), message, None)
            gap = gaps.gap(a, b)
            if gap is not None and self._is_new(gap, LEAST_GAP, a):
                found = self._trace(when, (first, second), (a, b), gap)
                if found is not None:
                    return found
        return None

    def _trace(
        self,
        when: tuple[int, Stage],
        pair: tuple[TracedOperation, TracedOperation],
        given: tuple[TracedTensor, TracedTensor],
        gap: float,
    ) -> Divergence | None:
        lone = [self._lone_sources(run, operand) for run, operand in enumerate(given)]
        for run, sources in enumerate(lone):
            for each in sources:
                if each.random:
                    return self._drawn(when, (each, each), gap)
                if _is_copy(each) and self._is_new(damage := gaps.gap(each.inputs[0], each.outputs[0]), LEAST_GAP):
                    message = f"{wording.label(each)} changes the values that it copies in run {wording.RUNS[run]}"
                    return wording.at(ComparisonVerdict.ARITHMETIC, when, (each, each), message, damage)
        computed = [[each for each in sources if not _is_copy(each)] for sources in lone]
        if any(computed):
            return self._computed_otherwise(when, pair, computed, given, gap)
        roots = [sources[-1].inputs[0] if sources else each for sources, each in zip(lone, given, strict=True)]
        if any(each.origin is not None for each in roots) or when[1] is not Stage.FORWARD:
            return None
        if roots[0].name and self._step > 1:
            return None
        verdict = ComparisonVerdict.WEIGHTS if roots[0].name else ComparisonVerdict.DATA
        how = wording.by(gap) if gaps.is_floating(given[0]) else "in its values"
        message = f"{wording.label(pair[0])} is given {wording.tensor(roots[0])}, which differs {how}"
        return wording.at(verdict, when, pair, message, gap)

    def _computed_otherwise(
        self,
        when: tuple[int, Stage],
        pair: tuple[TracedOperation, TracedOperation],
        computed: list[list[TracedOperation]],
        given: tuple[TracedTensor, TracedTensor],
        gap: float,
    ) -> Divergence | None:
        """`computed` holds the operators behind each of `given` that the other run did not call."""
        every = [each for sources in computed for each in sources]
        noise = blame.AMPLIFICATION * (gaps.epsilon([given[0].dtype]) + self._level) * max(map(blame.scale, every))
        if any("c10d" in each.name or "empty" in each.name for each in every):
            return None
        lines = [{pairing.text(each) for each in tape} for tape in self._tapes]
        edited = any(pairing.text(each) not in lines[1 - run] for run in (0, 1) for each in computed[run])
        least = LEAST_GAP if edited else LEAST_COMPUTED_GAP
        if not (
            self._is_new(gap, max(least, blame.EPSILONS * self._epsilon), given[0]) and gap * gaps.norm(*given) > noise
        ):
            return None
        names = [", ".join(dict.fromkeys(map(wording.label, reversed(sources[:4])))) for sources in computed]
        message = f"A calls {names[0] or 'nothing'} where B calls {names[1] or 'nothing'}"
        makers = [sources[0] if sources else (computed[0] or computed[1])[0] for sources in computed]
        unequal = {each.name for each in computed[0]} != {each.name for each in computed[1]}
        verdict = (
            ComparisonVerdict.CODE if edited or (unequal and self._same_kernels()) else ComparisonVerdict.UNEXPLAINED
        )
        parting = wording.at(verdict, when, (makers[0], makers[1]), message, gap)
        parting.places = (makers[0].place if computed[0] else None, makers[1].place if computed[1] else None)
        parting.details = [f"the result, which {wording.label(pair[0])} takes next, differs {wording.by(gap)}"]
        return parting

    def _same_kernels(self) -> bool:
        """If so, other operators were the program's choice and not PyTorch's."""
        return self._trails[0].environment == self._trails[1].environment

    def _lone_sources(self, run: int, operand: TracedTensor) -> list[TracedOperation]:
        """The operators without a twin that it was computed by, the latest first."""
        tape, found, waiting = self._tapes[run], set(), [operand.origin]
        while waiting:
            index = waiting.pop()
            if index is not None and index not in found and index not in self._paired[run]:
                found.add(index)
                waiting += [each.origin for each in tape[index].inputs if not each.name]
        return [tape[index] for index in sorted(found, reverse=True) if not pairing.is_update(tape[index])]

    def _call(self, when: tuple[int, Stage], first: TracedOperation, second: TracedOperation) -> Divergence | None:
        """Differences that come from an operator's arguments, or from what it draws."""
        if not first.outputs or not second.outputs or blame.input_gap(first, second) > blame.AGREEMENT:
            return None
        a, b = first.outputs[0], second.outputs[0]
        gap, edited = gaps.gap(a, b), pairing.text(first) != pairing.text(second)
        if not gap:
            return None
        noticeable = gap > max(blame.EPSILONS * gaps.EPSILON, LEAP * blame.input_gap(first, second))
        if noticeable and self._is_new(blame.argument_gap(first, second), LEAST_GAP):
            verdict = ComparisonVerdict.CODE if edited else ComparisonVerdict.SETTINGS
            return wording.at(verdict, when, (first, second), wording.arguments(first, second), gap)
        if first.random and self._is_new(gap, LEAST_COMPUTED_GAP, a):
            return self._drawn(when, (first, second), gap)
        return None

    def _drawn(self, when: tuple[int, Stage], pair: tuple[TracedOperation, TracedOperation], gap: float) -> Divergence:
        first, second = self._trails
        both = all(any(each.random and each.module == pair[0].module for each in tape) for tape in self._tapes)
        message = f"{wording.label(pair[0])} draws " + ("different random numbers" if both else "in only one run")
        parting = wording.at(ComparisonVerdict.SEEDS if both else ComparisonVerdict.SETTINGS, when, pair, message, gap)
        if both and first.environment.get("device") != second.environment.get("device"):
            parting.advice = wording.OTHER_GENERATOR
        elif both and setups.seed(first) == setups.seed(second):
            parting.advice = "the seed is the same, so one run drew more before this, or uses another generator"
        return parting

    def _note(self, when: tuple[int, Stage], first: TracedOperation, second: TracedOperation) -> None:
        """Keep track of how far rounding has grown."""
        if self.intruder is None and first.phase is Phase.BACKWARD and not first.in_place:
            self.intruder = self._intruder(when, first, second)
        for a, b in zip(first.outputs, second.outputs, strict=True):
            apart = gaps.distance(a, b)
            self.exact = self.exact and not (apart and first.differentiated)
            self.forward_exact &= not (apart and first.differentiated and first.phase is Phase.FORWARD)
            if not apart or not first.differentiated or not gaps.is_floating(a):
                continue
            gap = apart / (max(gaps.norm(a, b), blame.scale(first, second) / blame.GAIN) or 1.0)
            agreed = blame.input_gap(first, second) <= blame.AGREEMENT
            if self.suspect is None and agreed and self._is_new(gap, SUSPECT_GAP, a):
                message = f"the result of {wording.label(first)} is the first to differ much, {wording.by(gap)}"
                self.suspect = wording.at(ComparisonVerdict.UNEXPLAINED, when, (first, second), message, gap)
                self.suspect.details = ["it is not blamed, since a last bit of an input can change its result"]
            self._level = max(self._level, gap if math.isfinite(gap) else 1.0)

    def _intruder(self, when: tuple[int, Stage], first: TracedOperation, second: TracedOperation) -> Divergence | None:
        for a, b in zip(first.inputs, second.inputs, strict=True):
            gap = gaps.gap(a, b)
            if gap is not None and a.origin not in self.pairs and self._is_new(gap, LEAST_COMPUTED_GAP, a):
                message = f"{wording.label(first)} is the first to be given a gradient that differs, {wording.by(gap)}"
                return wording.at(ComparisonVerdict.UNEXPLAINED, when, (first, second), message, gap)
        return None


def _is_copy(operation: TracedOperation) -> bool:
    if operation.name not in _COPIES or not len(operation.inputs) == len(operation.outputs) == 1:
        return False
    source, result = operation.inputs[0], operation.outputs[0]
    return (source.shape, source.dtype) == (result.shape, result.dtype)
