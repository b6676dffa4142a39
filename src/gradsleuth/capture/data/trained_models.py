"""Keep some recent training samples of each model, with which its evaluations are compared."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.capture.core import module_inspection, statistics, values
from gradsleuth.capture.data import model_samples, scores
from gradsleuth.capture.data.model_samples import Samples
from gradsleuth.facts.data.batches import Batch, Model, Task, TrainingBatch
from gradsleuth.facts.data.evaluations import Score

MAX_MODELS = 4  # Samples are kept of this many models, which are the latest to be trained.
RUN = 4  # This many steps in a row are sampled, once in each period.
EARLY_PERIOD, LATER_PERIOD = 16, 64  # The first holds for a new model. Scheduled measurements fall on the second.
MAX_CALLS = 6  # At most this many calls are sampled in one step.
ELEMENTS = 1 << 19  # This many elements are copied of one call's inputs, which is 2 MB.
BATCHES = 16  # This many batches are kept of one model.
SCORED_SAMPLES = 128  # The training score is that of the latest batches that hold this many samples.
MAX_ROWS = 50_000  # The digests of this many training samples are kept, to recognise an evaluation on them.


@dataclass(eq=False)
class TrainedModel:
    module: weakref.ref[nn.Module]
    first_step: int
    samples: collections.deque[Samples] = field(default_factory=lambda: collections.deque(maxlen=BATCHES))
    task: Task | None = None
    has_input_gradients: bool = False
    """Whether it has been called on inputs that require gradients, although those of training did not."""
    label_position: int | None = 0
    """Which of a batch's `delivered_labels` the loss gets. It is None if the loss gets other labels."""

    @property
    def latest(self) -> Samples:
        return self.samples[-1]

    def score(self) -> Score | None:
        outputs: list[Tensor] = []
        labels: list[Tensor] = []
        for each in reversed(self.samples):
            if each.outputs is None or each.labels is None or sum(map(len, labels)) >= SCORED_SAMPLES:
                break
            if not outputs or each.outputs.shape[1:] == outputs[0].shape[1:]:
                outputs.append(each.outputs)
                labels.append(each.labels)
        return scores.score(self.task, torch.cat(outputs), torch.cat(labels)) if outputs and self.task else None

    def delivered(self, samples: Samples) -> tuple[Task, Tensor] | None:
        """Return the labels that the dataloader has delivered with these samples, if they fit the outputs."""
        position = self.label_position
        if position is None or position >= len(samples.delivered_labels):
            return None
        return self.as_labels(samples, samples.delivered_labels[position])

    def as_labels(self, samples: Samples, labels: Tensor) -> tuple[Task, Tensor] | None:
        """Return the task and `labels`, if these can be labels for the outputs of the samples."""
        outputs, task = samples.outputs, self.task or (None if labels.is_floating_point() else Task.CLASSES)
        if outputs is None or task is None or outputs.dim() > 2:
            return None
        if task is Task.NUMBERS:
            return (task, labels) if outputs[0].numel() == 1 else None
        # A number far beyond the last class shows that this is an index or a length.
        highest = outputs[0].numel() if self.task else outputs[0].numel() - 1
        return (task, labels) if 0 < highest >= float(labels.max()) else None


class TrainedModels:
    """Call the methods that take tensors, and `pass_begins`, inside `values.unobserved`."""

    def __init__(self) -> None:
        self.rows: set[int] = set()
        self._models: dict[Model, TrainedModel] = {}
        self._shapes: WeakKeyDictionary[Model, list[tuple[int, ...]]] = WeakKeyDictionary()
        self._pending: dict[Batch, tuple[Samples, weakref.ref[nn.Module]]] = {}

    def find(self, model: Model, module: nn.Module) -> TrainedModel | None:
        """Return the trained model that has the same parameters or, if `model` is not trained, the same shapes."""
        if model not in self._shapes:
            with values.unobserved():
                tensors = module_inspection.parameters(module)
                self._shapes[model] = [tuple(each.shape) for each in tensors if statistics.is_plain(each)]
        if model in self._models:
            return self._models[model]
        latest_first = list(reversed(self._models))
        found = [each for each in latest_first if each.parameters == model.parameters]
        if not any(parameter.optimizers for parameter in model.parameters):
            found += [each for each in latest_first if self._shapes[each] == self._shapes[model] != []]
        return self._models[found[0]] if found else None

    def note_rows(self, batch: Batch) -> None:
        if len(self.rows) < MAX_ROWS:
            self.rows.update(batch.rows)

    def wants(self, batch: Batch) -> bool:
        trained = self._models.get(batch.model)
        age = 0 if trained is None else batch.step - trained.first_step
        is_due = age % EARLY_PERIOD < RUN if age < LATER_PERIOD else batch.step % LATER_PERIOD < RUN
        return is_due and len(self._pending) < MAX_CALLS

    def call_begins(self, batch: Batch, module: nn.Module, arguments: object, delivered_labels: list[Tensor]) -> None:
        if inputs := model_samples.inputs_of(batch, arguments):
            samples = model_samples.take(batch, inputs[:1], delivered_labels, ELEMENTS)
            self._pending[batch] = samples, weakref.ref(module)

    @property
    def is_sampling(self) -> bool:
        return bool(self._pending)

    def is_waiting_for(self, batch: Batch) -> bool:
        return batch in self._pending

    def call_returns(self, batch: Batch, result: object) -> None:
        samples, output = self._pending[batch][0], model_samples.output_of(batch, result)
        if output is not None and output.dim() <= 2 and output.numel() <= ELEMENTS * samples.stride:
            samples.set_outputs(output)

    def pass_begins(self, fact: TrainingBatch) -> None:
        """Keep the last sampled call of each model. Those before it may be an evaluation with gradients."""
        pending, self._pending = self._pending, {}
        for model, batch in {batch.model: batch for batch in fact.batches}.items():
            if batch not in pending:
                continue
            samples, module = pending[batch]
            trained = self._models.pop(model) if model in self._models else TrainedModel(module, batch.step)
            self._models[model] = trained
            trained.samples.append(samples)
            if len(self._models) > MAX_MODELS:
                del self._models[next(iter(self._models))]
            targets = fact.loss_targets if batch is fact.batches[-1] else None
            if targets is not None and len(targets.labels) == batch.shape[0] and samples.outputs is not None:
                _label(trained, samples, targets.task, torch.tensor(targets.labels, dtype=torch.float32, device="cpu"))
            elif (delivered := trained.delivered(samples)) is not None:
                trained.task = delivered[0]
                samples.set_labels(delivered[1])


def _label(trained: TrainedModel, samples: Samples, task: Task, labels: Tensor) -> None:
    if samples.outputs is not None and (task is Task.CLASSES or samples.outputs[0].numel() == 1):
        trained.task, trained.label_position = task, samples.position_of(labels)
        samples.set_labels(labels)
