"""Compare one process of each run: gather every sign of a parting, and keep the earliest."""

from __future__ import annotations

from collections.abc import Iterator

from gradsleuth.comparison import blame, gaps, pairing, setups, wording
from gradsleuth.comparison.curves import ONSET, Curves
from gradsleuth.comparison.tapes import TapeComparison
from gradsleuth.facts.comparison import Comparison, ComparisonVerdict, Divergence, Stage, WeightDrift, share
from gradsleuth.facts.run_trace import RunTrace, TracedTensor

GRADIENT_GAP = 0.1  # Of all the first gradients together. A few ReLUs that rounding flips give 1%.
EXACT_GRADIENT_GAP = 0.01  # After identical forward passes, in which none can flip.
GRADIENT_EPSILONS = 64  # Likewise, of a coarse dtype.


def when(parting: Divergence) -> tuple[int, Stage, bool]:
    return parting.step, parting.stage, parting.verdict is ComparisonVerdict.UNEXPLAINED


def compare(first: RunTrace, second: RunTrace) -> Comparison:
    trails, curves = (first, second), Curves(first, second)
    result = Comparison(first.rank, (first.steps, second.steps))
    result.settings, result.environment = setups.settings(*trails), setups.environment(*trails)
    result.changed_lines = setups.changed_lines(*trails)
    taped = sorted(first.tapes.keys() & second.tapes.keys())
    walks = {step: TapeComparison(trails, step, curves.level(step), curves.losses.get(step)) for step in taped}
    _measure(result, trails, curves, walks)
    differ = any(curves.losses.values()) or any(curves.weights.values())
    signs = [setups.parting(result.settings), setups.starting_weights(*trails), curves.rates()]
    signs += [*(walk.parting() for walk in walks.values()), *_updates(*trails, walks)]
    inexact = any(not walk.exact for step, walk in walks.items() if step <= ONSET)
    inexact |= any(gap for step, gap in curves.weights.items() if step <= ONSET)
    signs.append(curves.leap(rounds_differently=inexact))
    # A setting or an input that changes neither a loss nor a weight does not part the runs.
    harmless = not differ and bool(curves.losses or curves.weights)
    found = [
        sign for sign in signs if sign is not None and (not harmless or sign.verdict is ComparisonVerdict.ARITHMETIC)
    ]
    parting = min(found, key=when, default=None)
    result.parting = (
        _explain(parting, walks) if parting and parting.verdict is ComparisonVerdict.UNEXPLAINED else parting
    )
    if result.parting is not None and result.parting.verdict is ComparisonVerdict.DATA:
        setups.note_seeds(result.parting, *trails)
    result.verdict = (
        result.parting.verdict
        if result.parting
        else ComparisonVerdict.ROUNDING
        if differ
        else ComparisonVerdict.IDENTICAL
    )
    result.not_checked = list(_not_checked(result, trails, curves, walks))
    return result


def _updates(first: RunTrace, second: RunTrace, walks: dict[int, TapeComparison]) -> Iterator[Divergence]:
    """Whole steps of the optimizers, which compare even where one is fused and the other is not."""
    steps = sorted(first.updates.keys() & second.updates.keys())
    for step in steps:
        ours, theirs = first.updates[step], second.updates[step]
        pairs = [(ours[a], theirs[b]) for a, b in sorted(pairing.pair_operations(ours, theirs).items())]
        pairs = [(a, b) for a, b in pairs if len(a.inputs) > 1]
        for a, b in pairs:
            if (mismatch := blame.mismatch(a, b, gaps.EPSILON)) is not None:
                yield wording.arithmetic((step, Stage.UPDATE), a, b, mismatch)
        gap = gaps.overall_gap((a.inputs[1], b.inputs[1]) for a, b in pairs)
        exact = all(each in walks and walks[each].forward_exact for each in range(1, step + 1))
        least = EXACT_GRADIENT_GAP if exact else GRADIENT_GAP
        if step == steps[0] and gap > max(least, GRADIENT_EPSILONS * gaps.run_epsilon(first, second)):
            message = f"the gradients that the optimizer is given differ {wording.by(gap)}"
            yield Divergence(
                ComparisonVerdict.UNEXPLAINED, step, Stage.UPDATE, message, gap=gap, deep_at=f"1-{step + 1}"
            )


def _explain(parting: Divergence, walks: dict[int, TapeComparison]) -> Divergence:
    """Say what the tapes of those steps show or, if there are none, how to get them."""
    if parting.deep_at is None:
        return parting
    start, _, end = parting.deep_at.partition("-")
    steps = range(int(start), int(end or start) + 1)
    taped = [walks[step] for step in steps if step in walks]
    hints = [*(walk.lone_line() for walk in taped), *(walk.suspect or walk.intruder for walk in taped)]
    hint = next(filter(None, hints), None)
    if hint is not None:
        hint.details.append(f"at step {parting.step:,}, {parting.message}")
        return hint
    if len(taped) < len(steps):
        parting.advice = f"run both again with --deep-at {parting.deep_at} and compare those, to find the operator"
    else:
        parting.details.append("no operator on the tapes of these steps is to blame")
        parting.advice = "look at what tapes do not show: compiled regions, NumPy, collectives, and earlier steps"
        parting.deep_at = None
    return parting


def _measure(
    result: Comparison, trails: tuple[RunTrace, RunTrace], curves: Curves, walks: dict[int, TapeComparison]
) -> None:
    result.losses, result.taped_steps, result.weight_steps = len(curves.losses), [*walks], [*curves.weights]
    result.operators = sum(len(walk.pairs) for walk in walks.values())
    unequal = [(step, gap) for step, gap in curves.losses.items() if gap]
    if unequal:
        result.first_loss_gap, result.largest_loss_gap = unequal[0], max(unequal, key=lambda entry: entry[1])
    if not curves.weights:
        return
    ends = [trail.weights[result.weight_steps[-1]] for trail in trails]
    starts = [
        {id(now): then for then, now in pairing.pair_weights(setups.start(trail), end)}
        for trail, end in zip(trails, ends, strict=True)
    ]

    def moved(run: int, now: TracedTensor) -> float | None:
        return gaps.gap(starts[run][id(now)], now) if id(now) in starts[run] else None

    for a, b in pairing.pair_weights(*ends):
        if (gap := gaps.gap(a, b)) is not None:
            result.drift.append(WeightDrift(a.name, gap, (moved(0, a), moved(1, b))))
    result.drift.sort(key=lambda drift: -drift.gap)


def _not_checked(
    result: Comparison, trails: tuple[RunTrace, RunTrace], curves: Curves, walks: dict[int, TapeComparison]
) -> Iterator[str]:
    shortest = min(result.steps)
    if result.steps[0] != result.steps[1]:
        yield f"steps after {shortest:,}, which only run {wording.RUNS[result.steps[0] == shortest]} has"
    for run, trail in zip(wording.RUNS, trails, strict=True):
        if not trail.ended:
            yield f"the end of run {run}: it is still going, was killed, or could not write its trail"
    if not walks:
        yield "operators: the runs have no tape of the same step"
    if not curves.losses:
        yield "losses: none was read on the same step of both runs"
    for step in sorted((trails[0].cut_tapes | trails[1].cut_tapes) & walks.keys()):
        yield f"the later operators of step {step}; --deep-at {step} keeps them all"
    if result.verdict is not ComparisonVerdict.ROUNDING:
        return
    suspect = next(filter(None, (walk.suspect for walk in walks.values())), None)
    if suspect is not None:
        yield f"whether rounding explains this at step {suspect.step:,}: {suspect.message}"
    onset = result.first_loss_gap[0] if result.first_loss_gap else 0
    was_exact = onset > ONSET and all(walk.exact for step, walk in walks.items() if step < onset - 1)
    doubt = onset if was_exact else curves.jump()
    if doubt is not None and doubt not in walks:
        yield (
            f"why the losses' gap goes from {share(curves.level(doubt))} to {share(curves.losses[doubt])} at step "
            f"{doubt:,}; to see the operators, run both again with --deep-at {curves.deep_at(doubt)}"
        )
