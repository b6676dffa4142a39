"""How two runs were set up: their settings, models, starting weights, source lines and environments."""

from __future__ import annotations

import math
import os
import shlex

from gradsleuth.comparison import gaps, pairing, wording
from gradsleuth.facts.comparison import ComparisonVerdict, Difference, Divergence, Stage
from gradsleuth.facts.findings import Place
from gradsleuth.facts.run_trace import Plain, RunTrace, TracedTensor

LEAST_GAP = 1e-3  # Of starting weights. An initialiser that factors a matrix rounds by less.
MIN_SHARED_LINES = 0.3  # Of the shorter program. Any two have `loss.backward()` and the like in common.
MAX_SHAPES = 3  # Parameters whose shapes are listed.


def environment(first: RunTrace, second: RunTrace) -> list[Difference]:
    theirs = second.environment
    return [Difference(name, a, theirs[name]) for name, a in first.environment.items() if theirs.get(name, a) != a]


def settings(first: RunTrace, second: RunTrace) -> list[Difference]:
    """An option that only one run has comes from another optimizer, or another release of it."""
    found = _model(start(first), start(second))
    for name, (step, a) in first.settings.items():
        other_step, b = second.settings.get(name, (step, a))
        if a != b:
            found.append(Difference(name, a, b, min(step, other_step)))
        elif name == "optimizer" and step != other_step:
            found.append(Difference("steps before the first update", step, other_step, min(step, other_step)))
    return found


def arguments(first: list[str], second: list[str]) -> list[Difference]:
    """Of two commands. The interpreter and the script may lie in other folders."""
    a, b = ([os.path.basename(w) if w.endswith(".py") else w for w in command[1:]] for command in (first, second))
    return [Difference("command", shlex.join(a), shlex.join(b))] if a != b else []


def parting(differences: list[Difference]) -> Divergence | None:
    """The earliest of the settings that change what is computed."""

    def when(each: Difference) -> tuple[int, Stage]:
        return each.step, Stage.OPTIMIZER if "optimizer" in each.name or "update" in each.name else Stage.START

    first = min((each for each in differences if each.name != "seed"), key=when, default=None)
    if first is None:
        return None
    message = f"{first.name} is {first.first} in A and {first.second} in B"
    return Divergence(ComparisonVerdict.SETTINGS, *when(first), message, wording.ADVICE[ComparisonVerdict.SETTINGS])


def starting_weights(first: RunTrace, second: RunTrace) -> Divergence | None:
    pairs = pairing.pair_weights(start(first), start(second))
    least = max(LEAST_GAP, 4 * gaps.epsilon(each.dtype for pair in pairs for each in pair))
    apart = [(a.name, gap) for a, b in pairs if (gap := gaps.gap(a, b)) is not None and gap > least]
    if not apart:
        return None
    (name, gap), seeds = apart[0], (seed(first), seed(second))
    verdict = ComparisonVerdict.WEIGHTS if seeds[0] == seeds[1] else ComparisonVerdict.SEEDS
    message = f"{len(apart)} of {len(pairs)} parameters start from different values"
    seeded = "the same in both" if verdict is ComparisonVerdict.WEIGHTS else f"{seeds[0]} in A and {seeds[1]} in B"
    details = [f"the first is {name}, which differs {wording.by(gap)}", f"torch's seed is {seeded}"]
    return Divergence(verdict, 1, Stage.START, message, wording.ADVICE[verdict], details, parameter=name, gap=gap)


def note_seeds(parting: Divergence, first: RunTrace, second: RunTrace) -> None:
    """Shuffling and noise come before the first tape, so what they draw looks like data."""
    if seed(first) != seed(second):
        parting.verdict, parting.advice = ComparisonVerdict.SEEDS, wording.ADVICE[ComparisonVerdict.SEEDS]
        parting.details.append(f"torch's seed is {seed(first)} in A and {seed(second)} in B")
    elif first.generator != second.generator:
        parting.details.append("the seed is the same, but one run has drawn more from torch's generator by step 1")


def seed(trail: RunTrace) -> Plain:
    return trail.settings.get("seed", (0, None))[1]


def changed_lines(first: RunTrace, second: RunTrace) -> tuple[list[Place], list[Place]]:
    steps = (first.tapes.keys() & second.tapes.keys()) - first.cut_tapes - second.cut_tapes
    a, b = _lines(first, steps), _lines(second, steps)
    return [place for text, place in a.items() if text not in b], [place for text, place in b.items() if text not in a]


def are_unrelated(first: RunTrace, second: RunTrace) -> bool:
    """They have neither their model nor much of their text in common."""
    a, b = (_lines(trail, set(trail.tapes)).keys() for trail in (first, second))
    shapes = [sorted(each.shape for each in start(trail)) for trail in (first, second)]
    if shapes[0] == shapes[1] or not (a and b):
        return False
    return len(a & b) <= MIN_SHARED_LINES * min(len(a), len(b))


def start(trail: RunTrace) -> list[TracedTensor]:
    return trail.weights.get(0, [])


def _lines(trail: RunTrace, steps: set[int]) -> dict[str, Place]:
    """Those that build the graph. Others run or not according to the device."""
    operations = (each for step in sorted(steps) for each in trail.tapes[step] if each.differentiated)
    return {pairing.text(each): each.place for each in operations if each.place is not None and pairing.text(each)}


def _model(first: list[TracedTensor], second: list[TracedTensor]) -> list[Difference]:
    if not first or not second:
        return []
    reshaped = [(a, b) for a, b in pairing.pair_weights(first, second) if a.shape != b.shape]
    found = [Difference(f"the shape of {a.name}", str([*a.shape]), str([*b.shape])) for a, b in reshaped[:MAX_SHAPES]]
    sizes = [f"{sum(math.prod(each.shape) for each in w):,} weights in {len(w)} parameters" for w in (first, second)]
    dtypes = [", ".join(sorted({each.dtype for each in weights})) for weights in (first, second)]
    return found + [Difference(name, a, b) for name, (a, b) in (("the model", sizes), ("dtype", dtypes)) if a != b]
