"""Compare how two runs were set up: their settings, models, starting weights, source lines and environments."""

import math
import os
import shlex

from gradsleuth.comparison import gaps, pairing, wording
from gradsleuth.facts.comparison import ComparisonVerdict, Difference, Divergence, Stage
from gradsleuth.facts.findings import Place
from gradsleuth.facts.run_trace import Plain, RunTrace, TracedTensor

MIN_GAP = 1e-3  # Starting weights may have this gap. An initialiser that factorises a matrix rounds by less.
MIN_SHARED_LINES = 0.3  # Related runs share more of the shorter one's lines. Any two share `loss.backward()`.
MAX_SHAPES = 3  # At most this many parameters with different shapes are listed.


def environment(first: RunTrace, second: RunTrace) -> list[Difference]:
    other = second.environment
    return [Difference(name, a, other[name]) for name, a in first.environment.items() if other.get(name, a) != a]


def settings(first: RunTrace, second: RunTrace) -> list[Difference]:
    """Return the settings that differ. An option that only one run's optimizer or version has is left out."""
    found = _model(start(first), start(second))
    for name, (step, a) in first.settings.items():
        other_step, b = second.settings.get(name, (step, a))
        if a != b:
            found.append(Difference(name, a, b, min(step, other_step)))
        elif name == "optimizer" and step != other_step:
            found.append(Difference("steps before the first update", step, other_step, min(step, other_step)))
    return found


def arguments(first: list[str], second: list[str]) -> list[Difference]:
    """Return how the two commands' arguments differ. The interpreter and the scripts' folders are ignored."""
    a, b = ([os.path.basename(w) if w.endswith(".py") else w for w in command[1:]] for command in (first, second))
    return [Difference("command", shlex.join(a), shlex.join(b))] if a != b else []


def setting_divergence(differences: list[Difference]) -> Divergence | None:
    """Return a divergence for the earliest of these differences that changes what is computed."""

    def when(each: Difference) -> tuple[int, Stage]:
        return each.step, Stage.OPTIMIZER if "optimizer" in each.name or "update" in each.name else Stage.START

    first = min((each for each in differences if each.name != "seed"), key=when, default=None)
    if first is None:
        return None
    message = f"{first.name} is {first.first} in A and {first.second} in B"
    return Divergence(ComparisonVerdict.SETTINGS, *when(first), message, wording.ADVICE[ComparisonVerdict.SETTINGS])


def starting_weights(first: RunTrace, second: RunTrace) -> Divergence | None:
    pairs = pairing.pair_weights(start(first), start(second))
    min_gap = max(MIN_GAP, 4 * gaps.epsilon(each.dtype for pair in pairs for each in pair))
    apart = [(a.name, gap) for a, b in pairs if (gap := gaps.gap(a, b)) is not None and gap > min_gap]
    if not apart:
        return None
    (name, gap), seeds = apart[0], (seed(first), seed(second))
    verdict = ComparisonVerdict.WEIGHTS if seeds[0] == seeds[1] else ComparisonVerdict.SEEDS
    message = f"{len(apart)} of {len(pairs)} parameter tensors start from different values"
    seeded = "the same in both" if verdict is ComparisonVerdict.WEIGHTS else f"{seeds[0]} in A and {seeds[1]} in B"
    details = [f"the first is {name}, which differs {wording.by(gap)}", f"torch's seed is {seeded}"]
    return Divergence(verdict, 1, Stage.START, message, wording.ADVICE[verdict], details, parameter=name, gap=gap)


def note_seeds(divergence: Divergence, first: RunTrace, second: RunTrace) -> None:
    """Blame different data on the seeds if those differ. Shuffling and noise are drawn before the first tape."""
    if seed(first) != seed(second):
        divergence.verdict, divergence.advice = ComparisonVerdict.SEEDS, wording.ADVICE[ComparisonVerdict.SEEDS]
        divergence.details.append(f"torch's seed is {seed(first)} in A and {seed(second)} in B")
    elif first.generator != second.generator:
        divergence.details.append("the seed is the same, but one run drew more random numbers before step 1")


def seed(trace: RunTrace) -> Plain:
    return trace.settings.get("seed", (0, None))[1]


def changed_lines(first: RunTrace, second: RunTrace) -> tuple[list[Place], list[Place]]:
    steps = (first.tapes.keys() & second.tapes.keys()) - first.truncated_tapes - second.truncated_tapes
    a, b = _lines(first, steps), _lines(second, steps)
    return [place for text, place in a.items() if text not in b], [place for text, place in b.items() if text not in a]


def are_unrelated(first: RunTrace, second: RunTrace) -> bool:
    """Return whether the runs have different models and few source lines in common."""
    a, b = (_lines(trace, set(trace.tapes)).keys() for trace in (first, second))
    shapes = [sorted(each.shape for each in start(trace)) for trace in (first, second)]
    if shapes[0] == shapes[1] or not (a and b):
        return False
    return len(a & b) <= MIN_SHARED_LINES * min(len(a), len(b))


def start(trace: RunTrace) -> list[TracedTensor]:
    return trace.weights.get(0, [])


def _lines(trace: RunTrace, steps: set[int]) -> dict[str, Place]:
    """Return the source lines that build the autograd graph. Whether other lines run may depend on the device."""
    operations = (each for step in sorted(steps) for each in trace.tapes[step] if each.differentiated)
    return {text: each.place for each in operations if each.place is not None and (text := pairing.source_line(each))}


def _model(first: list[TracedTensor], second: list[TracedTensor]) -> list[Difference]:
    if not first or not second:
        return []
    reshaped = [(a, b) for a, b in pairing.pair_weights(first, second) if a.shape != b.shape]
    found = [Difference(f"the shape of {a.name}", str([*a.shape]), str([*b.shape])) for a, b in reshaped[:MAX_SHAPES]]
    sizes = [f"{sum(math.prod(each.shape) for each in w):,} weights in {len(w)} tensors" for w in (first, second)]
    dtypes = [", ".join(sorted({each.dtype for each in weights})) for weights in (first, second)]
    return found + [Difference(name, a, b) for name, (a, b) in (("the model", sizes), ("dtype", dtypes)) if a != b]
