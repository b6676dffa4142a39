"""The samples of one epoch, on one rank and on all of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.batches import Loader
from gradsleuth.facts.data.ledger import SampleCounts, SampleLedger


class DatasetIdentity(NamedTuple):
    """What tells one rank's dataset from another's."""

    selection: int = 0
    """A hash of which part of a larger dataset or tensor it is."""
    whole: int = 0
    """The length of that larger one."""
    contents: int = 0
    """A hash of a few of its samples."""


@dataclass
class RankEpoch:
    """The samples that a dataloader gave on one rank in one whole epoch: indices, or digests for a stream."""

    counts: SampleCounts
    size: int | None
    first_batch: int
    """A hash of the first batch's samples, in their order."""
    dataset: DatasetIdentity


@dataclass(slots=True)
class EpochEnded(Fact):
    """Published when an iteration over a dataloader is over, if the program trained during it.

    This holds for the first few iterations, and then for those whose number is a power of two.
    """

    loader: Loader
    ledger: SampleLedger
    finished: bool
    """Whether the dataloader gave all its batches."""
    rank: int
    samples: RankEpoch | None = None
    """These are known for the first few epochs that finish."""
    workers: list[SampleCounts] = field(default_factory=list)
    """The samples that each worker of an `IterableDataset` gave."""


@dataclass(slots=True)
class EpochCounted(Fact):
    """Published on the first rank, or the only process, once the samples of a whole epoch are known for every rank."""

    loader: Loader
    ledger: SampleLedger
    ranks: list[RankEpoch]
