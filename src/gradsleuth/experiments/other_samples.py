"""A sample's output depends on the other samples in its batch.

One sample is changed, and no other sample's output may move. Batch normalisation is given fixed statistics for this.
If other outputs do move, the change is followed back to the operator that spread it. A reshape that scrambles the
batch, a sequence layer that runs along the batch, a softmax over the batch, and a broadcast that pairs every sample
with every other are reported. Samples that meet on purpose, as in a contrastive loss or a graph, are not.

Bad:

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(2, 6, batch_first=True, bidirectional=True), nn.Linear(12, 3)
        def forward(self, x):
            order = torch.randperm(len(x))
            state = self.rnn(x[order].view(-1, 4, 2))[1]
            return self.head(state.view(-1, 12))[order.argsort()]
    model = Encoder()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)

Good:

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(2, 6, batch_first=True, bidirectional=True), nn.Linear(12, 3)
        def forward(self, x):
            order = torch.randperm(len(x))
            state = self.rnn(x[order].view(-1, 4, 2))[1]
            return self.head(state.transpose(0, 1).flatten(1))[order.argsort()]
    model = Encoder()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

import dataclasses
import functools
import math

import torch
from torch import Tensor, nn
from torch.utils.data import SequentialSampler

from gradsleuth.experiments import later_tokens
from gradsleuth.experiments.base import (
    NO_DATA,
    Absent,
    CannotRun,
    Held,
    Picture,
    Result,
    Severity,
    Subject,
    broken,
    percent,
    place,
)
from gradsleuth.interventions import operators, padding
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.operators import TracedOperator, TracedValue
from gradsleuth.interventions.step import ModelOutput, StepResult
from gradsleuth.rules import wording

NAME = "model/reads-other-samples"

MIN_SAMPLES = 2
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias")
_SOFTMAXES = ("_softmax", "_log_softmax")
_ARITHMETIC = ("add", "sub", "mul", "div")
SMALL_CHANGE = 1e-3  # A sample that is moved by this share keeps its place in a batch that is sorted by value.


@dataclasses.dataclass
class _Trial:
    size: int
    sample: int
    leak: float
    """The change in the other samples' outputs, relative to the whole change."""
    changes: Tensor
    operator: TracedOperator | None
    output_shape: tuple[int, ...]


def perform(subject: Subject) -> Result:
    if subject.only_draws:
        return NO_DATA
    index, batch = subject.main_input(), subject.batch
    if not subject.knows_sample_axis and (shift := later_tokens.find_shift(subject)) and shift.index == index:
        batch, subject = shift.batch, dataclasses.replace(subject, knows_sample_axis=True)  # Time is the other axis.
    layouts = [batch]
    if not subject.knows_sample_axis and batch.tensors[index].ndim > 1:
        other = 1 - (batch.axes[index] or 0)
        layouts.append(batch.with_size(batch.tensors[index].shape[other], other))
    if batch.size < MIN_SAMPLES:
        return Absent("a batch has one sample")
    trials = []
    for layout in layouts:
        # The first or the last sample alone may be all that a faulty layer reads, or have no later one to reach.
        samples = dict.fromkeys((layout.size // 2 - (layout.size == 2), layout.size - 1)) if layout.size > 1 else {}
        found = [trial for sample in samples if (trial := _try(subject, layout, index, sample)) is not None]
        worst = max(found, key=lambda trial: trial.leak, default=None)
        if worst is not None and worst.leak <= subject.tolerance:
            return Held(f"changing one of {worst.size} samples moved no other sample's output")
        trials += [worst] if worst is not None else []
    if not trials and subject.is_whole_dataset:
        return Absent("every step trains on all of the data, and not on a batch of separate samples")
    if not trials:
        raise CannotRun("no output of the model has a part for each sample that changes with that sample")
    # If the axis of the samples is not known, it is the one along which a change stays confined for longest.
    trial = max(trials, key=lambda each: each.operator.index if each.operator is not None else -1)
    if trial.operator is None:
        raise CannotRun("other samples' outputs move, and the operator that causes it could not be found")
    return _judge(subject, trial, trial.operator)


def _try(subject: Subject, batch: StepBatch, index: int, sample: int) -> _Trial | None:
    altered = padding.with_other_samples(batch, index, torch.arange(batch.size) == sample)
    trial = _measure(subject, batch, altered, sample)
    if trial is not None and trial.leak > subject.tolerance and _sorts_samples(subject, batch.size):
        old, new = batch.tensors[index], altered.tensors[index]
        if old.is_floating_point():
            return _measure(subject, batch, batch.with_tensor(index, old.lerp(new, SMALL_CHANGE)), sample) or trial
    return trial


def _sorts_samples(subject: Subject, size: int) -> bool:
    return any(each.name == "sort" and each.inputs[0].shape == (size,) for each in subject.baseline.operators)


def _measure(subject: Subject, batch: StepBatch, altered: StepBatch, sample: int) -> _Trial | None:
    result, trials = subject.step.run(altered), []
    for before, after in _paired_outputs(subject.baseline, result):
        changes = _changes_by_sample((before.tensor - after.tensor).nan_to_num(0, 0, 0).square(), batch.size)
        if changes is not None and changes.sum() > 0:
            leak = float((changes.sum() - changes.max()) / changes.sum()) ** 0.5
            scale = float(before.tensor.nan_to_num(0, 0, 0).norm())
            is_rounding = float(changes.sum() - changes.max()) ** 0.5 <= subject.tolerance / 100 * scale
            trials.append((0.0 if is_rounding else leak, changes, before))
    if not trials:
        return None
    leak, changes, output = max(trials, key=lambda each: each[0])
    operator = None
    if leak > subject.tolerance and output.traced is not None:
        pairs = operators.counterparts(subject.baseline.operators, subject.step.run(altered, trace=True).operators)
        is_confined = functools.partial(_is_confined, batch.size)
        operator = operators.spreading_operator(output.traced, pairs, is_confined, subject.slice_tolerance)
    return _Trial(batch.size, sample, leak, changes.sqrt(), operator, tuple(output.tensor.shape))


def _paired_outputs(first: StepResult, second: StepResult) -> list[tuple[ModelOutput, ModelOutput]]:
    pairs = zip(first.outputs, second.outputs, strict=False)
    return [(before, after) for before, after in pairs if before.tensor.shape == after.tensor.shape]


def _samples_along(length: int, size: int) -> list[Tensor]:
    """Return each way in which an axis can be the samples merged with other axes, as the sample of every index."""
    rest = length // size if length % size == 0 else 0
    return [torch.arange(length) // inner % size for inner in range(1, rest + 1) if rest % inner == 0]


def _changes_by_sample(squares: Tensor, size: int) -> Tensor | None:
    """Return each sample's part of a change, by the layout under which one sample has the most of it."""
    sums = [squares.movedim(axis, 0).reshape(length, -1).double().sum(1) for axis, length in enumerate(squares.shape)]
    axes = range(max(squares.ndim - 1, 1)) if size not in squares.shape[-1:] else range(squares.ndim)
    layouts = [torch.bincount(each, sums[axis]) for axis in axes for each in _samples_along(len(sums[axis]), size)]
    return max(layouts, key=lambda changes: float(changes.max()), default=None)


def _is_confined(size: int, shape: tuple[int, ...], changed: list[Tensor | None]) -> bool:
    counts = [length if each is None else int(each.sum()) for length, each in zip(shape, changed, strict=True)]
    for axis, each in enumerate(changed):
        if each is not None and any(len(samples[each].unique()) == 1 for samples in _samples_along(len(each), size)):
            return True
        if math.prod(shape[axis : axis + 2]) == size and math.prod(counts[axis : axis + 2]) == 1:
            return True  # The batch is split into groups.
    return False


def _judge(subject: Subject, trial: _Trial, operator: TracedOperator) -> Result:
    layer = next((m for m in operator.modules if isinstance(m, nn.RNNBase | nn.MultiheadAttention)), None)
    before, after = operator.inputs[0].shape, operator.outputs[0].shape
    is_normalisation = any(type(module).__name__.endswith("Norm") for module in operator.modules[-1:])
    if layer is not None and _rows_are_one_sequence(subject, layer, trial.size):
        return Absent(f"{subject.step.name_of(operator)} reads the rows of a batch as the steps of one sequence")
    if layer is not None and subject.knows_sample_axis:
        message = f"{subject.step.name_of(operator)} treats the batch axis as the sequence, so samples mix"
        fix = "match batch_first to the input's layout" if layer.batch_first else "pass batch_first=True"
    elif layer is None and operator.name in _RESHAPES and not is_normalisation and _has_samples(after, trial.size):
        message = f"reshaping {wording.shape(before)} to {wording.shape(after)} mixes the samples of a batch"
        fix = "move axes with permute() or transpose() first; view() and reshape() keep the order of the elements"
    elif (
        layer is None
        and operator.name in _SOFTMAXES
        and subject.knows_sample_axis
        and len(before) > 1
        and before[-1] > 1
    ):
        message = f"the softmax of {wording.shape(before)} is taken over the samples of the batch"
        fix = "take it over the axis of the classes or positions, which is usually dim=-1"
    elif layer is None and _is_stray_broadcast(operator, trial):
        shapes = " and ".join(wording.shape(each.shape) for each in operator.inputs[:2])
        message = f"{shapes} broadcast to {wording.shape(after)}, which pairs every sample with every other"
        fix = "give both the same number of axes, with unsqueeze(), squeeze() or keepdim=True"
    elif operator.name == "sort" or (layer is not None and not subject.knows_sample_axis):
        raise CannotRun(f"a change spreads in {place(subject, operator)}, where the samples cannot be told apart")
    else:
        return Absent(f"the samples of a batch are combined by {place(subject, operator)}, as they may be on purpose")
    others = int((trial.changes > subject.tolerance * trial.changes.max()).sum()) - 1
    return broken(
        NAME,
        Severity.WARNING,
        message,
        at=operator.site,
        fix=fix,
        related=[(subject.step.call_site, "the model is called here")],
        details=[
            f"changing sample {trial.sample} of {trial.size} moved the outputs of {others} more, "
            f"which make up {percent(trial.leak**2)} of the squared change",
            f"the change stays within one sample up to {place(subject, operator)}",
        ],
        evidence={"operator": operator.name, "samples": trial.size, "share_in_others": trial.leak**2},
        picture=Picture.of("Change of each sample's output", "sample", trial.changes.tolist(), [trial.sample]),
    )


def _rows_are_one_sequence(subject: Subject, layer: nn.RNNBase | nn.MultiheadAttention, size: int) -> bool:
    """A layer that gets one vector for each row has no other sequence to run along, as in a rollout of a policy."""
    sampler = getattr(subject.loader.iterator._index_sampler, "sampler", None) if subject.loader else None
    if sampler is not None and not isinstance(sampler, SequentialSampler):
        return False
    inside = {each for each in subject.baseline.operators if layer in each.modules}
    given = (value for each in inside for value in each.inputs if value.batch and value.operator not in inside)
    width = layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim
    return max((math.prod(each.shape) for each in given if each.shape[-1:] == (width,)), default=0) == size * width


def _is_stray_broadcast(operator: TracedOperator, trial: _Trial) -> bool:
    """Code that compares samples on purpose adds the axes itself, takes both from one tensor, or returns all pairs."""
    if operator.name not in _ARITHMETIC or len(operator.inputs) != 2 or trial.output_shape.count(trial.size) > 1:
        return False
    first, second = operator.inputs
    counts = [each.shape.count(trial.size) for each in (first, second, operator.outputs[0])]
    sources = [_before_views(each) for each in (first, second)]
    are_alike = sources[0] is sources[1] or all(each.operator and each.operator.name == "sum" for each in sources)
    return counts == [1, 1, 2] and len(first.shape) != len(second.shape) and not are_alike


def _before_views(value: TracedValue) -> TracedValue:
    while value.operator is not None and value.operator.name in (*_RESHAPES, "unsqueeze", "t", "permute", "transpose"):
        value = value.operator.inputs[0]
    return value


def _has_samples(shape: tuple[int, ...], size: int) -> bool:
    return size in shape or any(length % size == 0 for length in shape[:-1])
