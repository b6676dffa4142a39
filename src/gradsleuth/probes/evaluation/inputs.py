"""Compare the inputs of an evaluation with those of training, and list the changes that might undo a difference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.capture.data.scores import MIN_SAMPLES
from gradsleuth.facts.data.evaluations import Correction, InputDifference, Moments

SHIFT, RATIO = (
    0.5,
    1.5,
)  # A channel differs if its mean is this many standard deviations off, or its spread this factor.
FAR_SHIFT, FAR_RATIO = 2.0, 3.0  # No usual augmentation goes as far as this.
STANDARD_ERRORS = 5.0  # A shift must also be this many standard errors, which chance does not reach.
DIFFERING_SHARE = 0.25  # Rare features differ by chance, so this share must differ unless one is shifted far.
EXACT = 1e-4  # Statistics this close to 0 and 1 come from the data's own scaler. Chance would leave 1 / sqrt(samples).
MAX_ELEMENTS = 1 << 18  # Statistics come from about this many elements, or from the fewest samples that will do.
MAX_CHANNELS = 4096  # They are taken along an axis of at most this length.
MAX_COLOURS = 4  # An image whose last axis is no longer than this has its channels last.
MAX_GRID_AXES = 8  # Points with more features than this are not tested for lying on a grid.
MAX_REORDERED = 64  # Channels are matched by their statistics only if there are at most this many.

Transform = Callable[[Tensor], Tensor]


@dataclass
class Channels:
    """The mean and the standard deviation of each channel, in some samples."""

    mean: Tensor
    std: Tensor
    error: Tensor
    """The standard error of the mean."""

    @classmethod
    def of(cls, moments: Tensor, weights: Tensor | None = None) -> Channels:
        weights = torch.ones_like(moments[:, 0, 0]) if weights is None else weights
        weights = (weights / weights.sum()).view(-1, 1)
        mean, square = (moments[:, 0] * weights).sum(0), (moments[:, 1] * weights).sum(0)
        variance_of_means = ((moments[:, 0] - mean).square() * weights).sum(0)
        return cls(
            mean, (square - mean.square()).clamp(min=0).sqrt(), (variance_of_means * weights.square().sum()).sqrt()
        )

    @property
    def overall(self) -> Moments:
        variance = self.std.square().mean() + self.mean.var(correction=0)
        return Moments(float(self.mean.mean()), float(variance.sqrt()))


@dataclass
class Distributions:
    """The channels along one axis, in training and in an evaluation."""

    axis: int
    training: Channels
    evaluation: Channels

    def difference(self) -> InputDifference | None:
        training, evaluation = self.training, self.evaluation
        varies = training.std > EXACT * training.mean.abs()
        distance = (evaluation.mean - training.mean).abs()
        is_certain = distance > STANDARD_ERRORS * torch.hypot(training.error, evaluation.error)
        shift = distance * is_certain / torch.minimum(training.std, evaluation.std.where(evaluation.std > 0, math.inf))
        ratio = (evaluation.std / training.std).log().abs().nan_to_num(posinf=0.0)
        shift, ratio, channels = shift[varies], ratio[varies], int(varies.sum())
        differing = int(((shift > SHIFT) | (ratio > math.log(RATIO))).sum())
        far = int(((shift > FAR_SHIFT) | (ratio > math.log(FAR_RATIO))).sum())
        if not differing or (differing < DIFFERING_SHARE * channels and float(shift.max()) < FAR_SHIFT):
            return None
        is_narrower = float(shift.max()) <= SHIFT and bool((evaluation.std < RATIO * training.std)[varies].all())
        overall = training.overall, evaluation.overall
        median = float((evaluation.std / training.std)[varies].median())
        return InputDifference(*overall, channels, differing, median, 2 * far > channels, is_narrower)

    def rescalings(self) -> Iterator[tuple[Correction, Transform]]:
        training, evaluation, axis = self.training, self.evaluation, self.axis
        wanted, found = training.overall, evaluation.overall
        if found.std > 0:
            yield Correction.SCALE, lambda x: (x - found.mean) * (wanted.std / found.std) + wanted.mean
        if (order := self._order()) is not None:
            yield Correction.CHANNEL_ORDER, lambda x: x.index_select(axis, order)
        factor = (training.std / evaluation.std).where(evaluation.std > EXACT * evaluation.mean.abs(), 1.0)
        offset = training.mean - evaluation.mean * factor
        if len(factor) > 1:
            yield Correction.CHANNEL_SCALES, lambda x: (x.movedim(axis, -1) * factor + offset).movedim(-1, axis)
        if found.std > 0 and abs(found.mean - wanted.mean) > SHIFT * wanted.std:
            yield Correction.INVERSION, lambda x: (found.mean - x) * (wanted.std / found.std) + wanted.mean

    def _order(self) -> Tensor | None:
        """Return the evaluation's channel that is nearest to each channel of training, if that reorders them."""
        training, evaluation = self.training, self.evaluation
        if len(training.mean) > MAX_REORDERED:
            return None
        order = torch.hypot(training.mean[:, None] - evaluation.mean, training.std[:, None] - evaluation.std).argmin(1)
        indices = order.tolist()
        return order if len(set(indices)) == len(indices) and indices != sorted(indices) else None


def distributions(training: Tensor, evaluation: Tensor, weights: Tensor | None) -> list[Distributions]:
    """Return the statistics along each axis that both have. `weights` are those of the training samples."""
    if min(len(training), len(evaluation)) < MIN_SAMPLES or training.dim() != evaluation.dim():
        return []
    stride = max(min(evaluation.numel() // MAX_ELEMENTS, len(evaluation) // (2 * MIN_SAMPLES)), 1)
    ours, theirs = _channel_moments(training), _channel_moments(evaluation[::stride])
    axes = [axis for axis in ours if axis in theirs and training.shape[axis] == evaluation.shape[axis]]
    finite = [axis for axis in axes if bool(ours[axis].isfinite().all() and theirs[axis].isfinite().all())]
    return [Distributions(axis, Channels.of(ours[axis], weights), Channels.of(theirs[axis])) for axis in finite]


def class_weights(training_labels: Tensor, labels: Tensor) -> Tensor | None:
    """Return weights that give the training samples the classes of the evaluation, in the same proportions.

    Inputs differ wherever the classes do, as they do at the start of a sorted dataset, and that is no fault.
    """
    _, index = torch.cat((training_labels, labels)).unique(return_inverse=True)
    ours, theirs = index[: len(training_labels)], index[len(training_labels) :]
    counts = [each.bincount(minlength=int(index.max()) + 1) for each in (ours, theirs)]
    weights = (counts[1] / counts[0])[ours].double()
    is_enough = float(weights.sum().square()) >= MIN_SAMPLES * float(weights.square().sum()) > 0
    return weights if is_enough else None


def own_scaling(table: Tensor) -> str:
    """Return what shows that a whole dataset was scaled by its own statistics, or "" if nothing does."""
    if table.dim() != 2 or not table.is_floating_point() or len(table) < MIN_SAMPLES:
        return ""
    low, high = table.aminmax(dim=0)
    spans = (low.abs() < EXACT / 100) & ((high - 1).abs() < EXACT / 100)
    is_centred = (table.float().mean(0).abs() < EXACT) & (low < high)
    centred, spanning = (table[:, each.nonzero()[:MAX_REORDERED, 0]].double() for each in (is_centred, spans))
    errors = [(centred.std(0, correction=correction) - 1).abs() for correction in (0, 1)]
    if _irregular_columns(centred[:, torch.minimum(*errors) < EXACT]):
        return "mean 0 and standard deviation 1"
    return "minimum 0 and maximum 1" if _irregular_columns(spanning) > 1 else ""


def _irregular_columns(table: Tensor) -> int:
    """Grids, indicators and clipped values have round statistics by construction, so they do not count."""
    gaps = table.sort(0).values.diff(dim=0)
    return int(((gaps[0] > 0) & (gaps[-1] > 0) & (gaps.std(0) > gaps.mean(0) / 2)).sum())


def is_grid(table: Tensor) -> bool:
    """Return whether the samples are evenly spaced points, as those for a plot of the model are."""
    if table.dim() != 2 or table.shape[1] > MAX_GRID_AXES:
        return False
    steps = [gaps for column in table.T if len(gaps := column.unique().diff())]
    return all(len(gaps) >= MIN_SAMPLES / 2 and float(gaps.max()) < 1.01 * float(gaps.min()) for gaps in steps)


def rearrangements(shape: tuple[int, ...]) -> Iterator[tuple[Correction, Transform]]:
    """Yield the ways in which a sample of this shape is commonly scrambled, which its statistics may not show."""
    side = math.isqrt(shape[-1])
    if len(shape) == 2 and side * side == shape[1] and side > MAX_COLOURS:  # It may be a flat image.
        yield Correction.TRANSPOSITION, lambda x: x.view(-1, side, side).mT.reshape(x.shape)
    if len(shape) not in (3, 4):
        return
    channels = _channel_axes(shape)[0] if len(shape) == 4 and shape[1] <= MAX_CHANNELS else 0
    rows, columns = (1, 2) if channels != 1 else (2, 3)
    if channels and shape[channels] == 3:
        yield Correction.CHANNEL_ORDER, lambda x: x.flip(channels)
    if shape[rows] == shape[columns]:
        yield Correction.TRANSPOSITION, lambda x: x.transpose(rows, columns)
    if min(shape[1], shape[-1]) > 1:
        yield Correction.AXIS_ORDER, lambda x: x.reshape(len(x), *shape[2:], shape[1]).movedim(-1, 1)
        yield Correction.AXIS_ORDER, lambda x: x.movedim(1, -1).reshape(x.shape)
    if channels:
        yield Correction.FLIP, lambda x: x.flip(rows)
        yield Correction.FLIP, lambda x: x.flip(columns)


def _channel_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes that may hold the channels or features. A sequence may have them on either."""
    axes = [1, 2] if len(shape) == 3 else [len(shape) - 1 if shape[-1] <= MAX_COLOURS < shape[1] else 1]
    return [axis for axis in axes if shape[axis] <= MAX_CHANNELS]


def _channel_moments(inputs: Tensor) -> dict[int, Tensor]:
    """Return, for each axis of channels, the mean and the mean square of each channel of each sample."""
    if inputs.dim() < 2 or not inputs.is_floating_point():
        return {}
    found = {}
    for axis in _channel_axes(tuple(inputs.shape)):
        table = inputs.double().movedim(axis, 1).reshape(len(inputs), inputs.shape[axis], -1)
        found[axis] = torch.stack((table.mean(2), table.square().mean(2)), 1)
    return found
