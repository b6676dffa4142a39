"""The ledger of samples: which ones a dataloader has given for training, how often, and which never."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gradsleuth.facts.subjects import Site
from gradsleuth.facts.units import counted

MAX_KEPT = 8192  # Samples that are counted one by one. This takes under 1 MB, and estimates a share to about 2%.
INDEX_BITS = 40  # The origin of a sample has its index in these bits, and above them the number of its dataset.

_MULTIPLIER = 0x9E3779B97F4A7C15  # This is 2^64 over the golden ratio, which spreads any run of indices evenly.
_MASK = (1 << 64) - 1


class SampleCounts:
    """How often each sample has occurred, in bounded memory. A sample is an integer: an index or a digest.

    Beyond `MAX_KEPT` samples, only those whose hash begins with `level` zero bits are counted, and the figures are
    estimates. Every instance, in any process, chooses the same samples, so that they can be merged and compared.
    """

    def __init__(self, times: Mapping[int, int] | None = None, level: int = 0, total: int = 0) -> None:
        self.times: Counter[int] = Counter(times)
        self.level = level
        self.total = total
        """The exact number of occurrences, of all samples."""

    @classmethod
    def union(cls, parts: Iterable[SampleCounts]) -> SampleCounts:
        whole = cls()
        for part in parts:
            whole.merge(part)
        return whole

    @property
    def distinct(self) -> int:
        """The number of different samples. It is exact at level 0, and whenever all have occurred equally often."""
        return round(self.total * len(self.times) / self.times.total()) if self.times else 0

    def add(self, samples: Sequence[int]) -> None:
        self.total += len(samples)
        self.times.update(_chosen(samples, self.level))
        self.thin(MAX_KEPT)

    def merge(self, other: SampleCounts) -> None:
        self.total += other.total
        if other.level > self.level:
            self._raise_level(other.level)
        self.times.update({sample: other.times[sample] for sample in _chosen(other.times, self.level)})
        self.thin(MAX_KEPT)

    def thin(self, most: int) -> None:
        while len(self.times) > most:
            self._raise_level(self.level + 1)

    def share_in(self, other: SampleCounts) -> float:
        """Return the share of these samples that have also occurred in `other`."""
        comparable = set(_chosen(self.times, other.level))
        return len(comparable & other.times.keys()) / len(comparable) if comparable else 0.0

    def _raise_level(self, level: int) -> None:
        self.level = level
        self.times = Counter({sample: self.times[sample] for sample in _chosen(self.times, level)})


def datasets_of(origins: SampleCounts) -> set[int]:
    return {origin >> INDEX_BITS for origin in origins.times}


def _chosen(samples: Iterable[int], level: int) -> Iterable[int]:
    limit = 1 << (64 - level)
    return [sample for sample in samples if (sample * _MULTIPLIER) & _MASK < limit] if level else samples


@dataclass(frozen=True)
class SamplerSetup:
    """How a dataloader chooses its indices, taken from its sampler and the batch samplers around that."""

    kind: str
    """The name of the innermost sampler's class."""
    built_at: Site | None
    selects: bool
    """Whether it may be meant to leave samples out or to repeat them, as a weighted sampler is."""
    hand_written: bool
    built_for: int | None
    """The length of the dataset or of the weights that it was given."""
    divisions: tuple[int, ...]
    """The number of ranks among which each sampler divides the indices, innermost first, for those that divide them."""
    may_drop: int
    """The most samples that `drop_last` can drop from one rank's epoch."""


@dataclass(eq=False)
class SampleLedger:
    """What one dataloader has given on this rank, over all its epochs and workers."""

    size: int | None
    """The length of the dataset, if that is known."""
    sampler: SamplerSetup | None
    """This is None for an `IterableDataset`, whose samples have no indices."""
    trained: SampleCounts = field(default_factory=SampleCounts)
    """The indices from those iterations over the dataloader during which the program has trained."""
    origins: SampleCounts = field(default_factory=SampleCounts)
    """The same samples by their place in the underlying datasets, below any `Subset` and `ConcatDataset`.

    They are counted for only a few epochs, unless the sampler may select others later.
    """
    underlying: int = 0
    """The number of samples in those datasets."""
    latest: Sequence[int] = ()
    """The origins of the latest batch. They are known only while model calls are traced."""
    epochs: int = 0
    """The number of iterations that were trained on to their end."""
    restarts: int = 0
    """The number of iterations that were trained on, and dropped before their end."""
    longest: int = 0
    """The most batches in one of those."""

    def describe(self) -> str:
        """Return the figures in words, or "" if no sample with an index has been trained on."""
        counts = self.trained
        if not counts.times:
            return ""
        about = "about " if counts.level else ""
        distinct = min(counts.distinct, self.size or counts.distinct)
        least, most = min(counts.times.values()), max(counts.times.values())
        often = "once" if most == 1 else f"{most:,} times" if least == most else f"{least:,} to {most:,} times"
        if self.size is None:
            return f"trained on {about}{counted(distinct, 'sample')}, each {often}"
        never = self.size - distinct
        return f"trained on {about}{distinct:,} of {self.size:,} samples, each {often}, and never on {never:,}"
