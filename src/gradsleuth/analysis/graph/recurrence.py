"""Estimate how often a new input equals a trained one by chance, from how often inputs recur within each set."""

import math
from collections import Counter
from collections.abc import Sequence

from gradsleuth.facts.tape import Value

FEW_INPUTS = 20  # Inputs are few if there are at most this many possible ones for each that is trained on.
EXHAUSTED = 0.9  # A training set that holds this share of all possible inputs leaves none to hold out.
TAIL = 2.0  # Counting duplicates underestimates the chance by up to this factor, since it misses the rare inputs.
UNSEEN_DUPLICATES = 4  # A scored set may lack this many duplicates by luck.
LARGE_CLASS = 0.1  # The rate of duplicates is measured within each class that has this share of the samples.


def bits(inputs: Sequence[Value]) -> float:
    """Return the entropy of one sample of a batch, with its elements taken as independent, or infinity if unknown."""
    if not inputs or not all(value.contents for value in inputs if value.shape):
        return math.inf
    total = 0.0
    for value in (each for each in inputs if each.shape):
        width = len(value.contents) // value.shape[0]
        for column in range(width):
            shares = [count / value.shape[0] for count in Counter(value.contents[column::width]).values()]
            total -= sum(share * math.log2(share) for share in shares)
    return total if inputs[0].shape and inputs[0].shape[0] > 1 else math.inf


def are_few(entropy: float, trained: int) -> bool:
    """Return whether there are so few possible inputs that independent draws must overlap."""
    return entropy <= math.log2(FEW_INPUTS * trained)


def by_chance(first: Sequence[tuple[int, float | None]], scored: Sequence[int], trained: int, entropy: float) -> float:
    """Return the largest share of the `scored` rows that chance could put among the `trained` distinct ones.

    `first` holds rows and labels from the first epoch, in which a row recurs only if the data holds it twice.
    """
    counts = Counter(row for row, _ in first)
    rate = sum(count for count in counts.values() if count > 1) / len(first)
    if are_few(entropy, trained):
        return 1.0 if entropy <= math.log2(trained / EXHAUSTED) else TAIL * rate
    # Oversampling makes duplicates in some classes only.
    sizes, doubled = Counter(label for _, label in first), Counter(label for row, label in first if counts[row] > 1)
    rates = [doubled[label] / size for label, size in sizes.items() if size >= LARGE_CLASS * len(first)]
    # A sampler that draws with replacement makes duplicates in the training set only.
    twins = sum(count for count in Counter(scored).values() if count > 1)
    return TAIL * min(rate, *rates, (twins + UNSEEN_DUPLICATES) * trained / len(scored) ** 2)
