"""How a model's evaluations compare with its training."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.batches import Batch, Task


class Score(NamedTuple):
    """The accuracy, averaged over the classes, or the R² of a regression."""

    task: Task
    value: float
    chance: float
    """What a constant prediction scores."""
    samples: int

    @property
    def above_chance(self) -> float:
        """The score on a scale from 0, for chance or worse, to 1, for a perfect one."""
        return max(self.value - self.chance, 0.0) / (1 - self.chance)


class Moments(NamedTuple):
    mean: float
    std: float


@dataclass(slots=True)
class InputDifference:
    """The inputs of an evaluation are distributed differently from those of training."""

    training: Moments
    evaluation: Moments
    """Both are taken over all elements."""
    channels: int
    differing: int
    """The number of channels, or features, whose mean or standard deviation differs."""
    ratio: float
    """The standard deviation in evaluation divided by that in training, for the median channel."""
    is_far: bool
    """Whether most of them differ by more than augmentation explains."""
    is_only_narrower: bool
    """Whether the evaluation's inputs merely spread less, as they do when noise is added in training."""


class Correction(enum.Enum):
    """A change to an evaluation that undoes one possible difference from training."""

    SCALE = enum.auto()  # All inputs get the mean and standard deviation of training.
    CHANNEL_ORDER = enum.auto()
    INVERSION = enum.auto()
    CHANNEL_SCALES = enum.auto()  # Each channel or feature gets its own mean and standard deviation of training.
    TRANSPOSITION = enum.auto()
    AXIS_ORDER = enum.auto()  # The inputs are read as if they had been reshaped where they should have been permuted.
    FLIP = enum.auto()
    LABELS = enum.auto()  # The classes are numbered differently.
    TRAINED_BUFFERS = enum.auto()  # A copy gets the buffers of the trained model.
    BATCH_STATISTICS = enum.auto()  # Batch normalisation uses the statistics of the batch.
    TRAINED_WEIGHTS = enum.auto()  # A copy gets the parameters and buffers of the trained model.


class Recovery(NamedTuple):
    """A change that has brought the score back, with the scores of the same samples without it and with it."""

    change: Correction
    before: Score
    after: Score


@dataclass(slots=True, eq=False)
class EvaluationComparison:
    """One evaluation against training. An evaluation is the calls of one model, from one line, between two steps."""

    batch: Batch
    """The evaluation's first call."""
    training_batch: Batch
    """A recent training call of the same model, or of the model that it is a copy of."""
    is_copy: bool
    held_out: bool
    """Whether its samples are others than those that were seen in training."""
    samples: int
    training_score: Score | None
    score: Score | None = None
    saw_metric: bool = False
    """Whether PyTorch was seen to compare the outputs with the labels. If not, they are inferred."""
    fits_one_batch: bool = False
    """Whether one of its batches scores as well as training, so that it may be several datasets in a row."""
    others_missed: bool = False
    """Whether further evaluations before the next step may have gone unsampled, because there were too many."""
    may_be_attacked: bool = False
    """Whether the program takes gradients of the model's inputs, as an adversarial attack does."""
    compared_inputs: bool = False
    inputs: InputDifference | None = None
    own_scaling: str = ""
    """What shows that the inputs were scaled by their own statistics, such as "mean 0 and standard deviation 1"."""
    norm_layers: int = 0
    """The number of batch normalisation layers that use their running statistics."""
    unmoved_layers: list[str] = field(default_factory=list)
    """Those of a copy whose running statistics are still the initial ones, although the trained model's are not."""
    weights_sum: float = 0.0
    """A sum of some of a copy's weights, which shows whether they have changed."""
    replayed: bool = False
    """Whether every change that could apply was tried."""
    recovery: Recovery | None = None


@dataclass(slots=True)
class EvaluationsCompared(Fact):
    """Published when training goes on, or the program ends, after evaluations that were sampled."""

    comparisons: list[EvaluationComparison]
