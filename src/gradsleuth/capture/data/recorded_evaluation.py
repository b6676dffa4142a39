"""What is kept of one evaluation until it is compared with training. Call all of it inside `values.unobserved`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage, nn

from gradsleuth.capture.core import module_inspection, readings, statistics
from gradsleuth.capture.core.internals import BATCH_NORMS
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.data.model_samples import Samples
from gradsleuth.capture.data.trained_models import TrainedModel
from gradsleuth.capture.tape.program import Program
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.data.batches import Batch, Task
from gradsleuth.facts.tape import Value

MAX_CALLS = 64  # Samples are kept of at most this many calls, which are spread evenly over the evaluation,
MIN_SAMPLES = 192  # or of as many as it takes to have this many samples.
MAX_SAMPLE_BYTES = 48 << 20  # Fewer calls are kept if their samples would take more than this.
MAX_WEIGHT_BYTES = 16 << 20  # Weights up to this size are copied, so that a replay still works once they are gone.


@dataclass
class TrainedTensor:
    """A parameter or buffer of the trained model, and the place of its counterpart in a copy's forward pass."""

    place: Value
    get: Callable[[], Tensor | None]
    is_buffer: bool


@dataclass
class ForwardPass:
    """The operators of the evaluation's first call."""

    program: Program
    inputs: list[Value]
    trained_tensors: list[TrainedTensor] = field(default_factory=list)
    output: Value | None = None

    @classmethod
    def begin(cls, recorder: Recorder, inputs: list[Tensor]) -> ForwardPass:
        recorder.program = Program()
        return cls(recorder.program, [recorder.describe(each) for each in inputs])

    def note_original(self, recorder: Recorder, copy: nn.Module, original: nn.Module) -> None:
        mine, theirs = _state(copy), _state(original)
        if [each.shape for each, _ in mine] == [each.shape for each, _ in theirs]:
            is_small = sum(each.nbytes for each, _ in theirs) <= MAX_WEIGHT_BYTES
            for (place, _), (tensor, is_buffer) in zip(mine, theirs, strict=True):
                get = readings.copy_of(tensor).get if is_small else weakref.ref(tensor)
                self.trained_tensors.append(TrainedTensor(recorder.describe(place), get, is_buffer))

    def finish(self, recorder: Recorder, output: Tensor | None) -> None:
        if recorder.program is self.program:
            recorder.take_program([])
            self.output = None if output is None or recorder.stopped else recorder.describe(output)
        weights = [(each, each.original()) for kept in self.program.given.values() for each in kept if each.original]
        if sum(storage.nbytes() for _, storage in weights if storage is not None) <= MAX_WEIGHT_BYTES:
            for each, storage in weights:
                each.copy, each.original = None if storage is None else _copy(storage), None


@dataclass(eq=False)
class RecordedEvaluation:
    batch: Batch
    trained: TrainedModel
    passes: int
    """The number of iterations over its dataloader that had begun."""
    calls: int = 0
    kept: list[Samples] = field(default_factory=list)
    interval: int = 1
    """Samples are kept of one call in this many."""
    forward: ForwardPass | None = None
    task: Task | None = None
    saw_metric: bool = False
    label_position: int | None = None
    """Which of a batch's `delivered_labels` the metric was seen to use."""
    labels_nearby: list[Tensor] = field(default_factory=list)
    """What may be the labels of the first call, among the program's variables."""
    norm_layers: int = 0
    unmoved_layers: list[str] = field(default_factory=list)
    weights_sum: float = 0.0

    @property
    def is_copy(self) -> bool:
        return self.batch.model.parameters != self.trained.latest.batch.model.parameters

    @property
    def is_unlabelled(self) -> bool:
        """Whether no labels have been seen so far, either here or in training."""
        return not (self.saw_metric or self.trained.task or any(each.delivered_labels for each in self.kept[:1]))

    def count_call(self) -> bool:
        """Count a call, and return whether samples of it are to be kept."""
        is_full = len(self.kept) > 2 and len(self.kept) * self.kept[-1].nbytes > MAX_SAMPLE_BYTES
        if is_full or len(self.kept) >= max(MAX_CALLS, MIN_SAMPLES // self.batch.shape[0]):
            self.kept, self.interval = self.kept[::2], 2 * self.interval
        self.calls += 1
        return (self.calls - 1) % self.interval == 0

    def inspect(self, module: nn.Module) -> None:
        """Note the state of the evaluated module."""
        layers = _norm_layers(module)
        self.norm_layers = sum(not module_inspection.is_training(layer) for _, layer in layers)
        if self.is_copy and (original := self.trained.module()) is not None:
            unmoved = [
                (name, _read_unmoved(layer), _read_unmoved(other))
                for (name, layer), (_, other) in zip(layers, _norm_layers(original), strict=False)
                if not module_inspection.is_training(layer)
            ]
            weights = [each for each, is_buffer in _state(module) if not is_buffer]
            self.weights_sum = sum(map(float, readings.on_host(*(each.float().sum() for each in weights[-2:]))))
            self.unmoved_layers += [name for name, own, other in unmoved if own.get() and not other.get()]


def _copy(storage: UntypedStorage) -> UntypedStorage:
    """`storage.clone()` crashes on a backend that is written in Python and has no allocator."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _state(module: nn.Module) -> list[tuple[Tensor, bool]]:
    """Return the parameters, and then the buffers other than counters, each with whether it is a buffer."""
    buffers = [each for _, layer in module_inspection.tree(module) for each in layer._buffers.values()]
    found = [(each, False) for each in module_inspection.parameters(module)]
    found += [(each, True) for each in buffers if each is not None and each.dim()]
    return [pair for pair in found if statistics.is_plain(pair[0])]


def _norm_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    layers = ((path, layer) for path, layer in module_inspection.tree(module) if isinstance(layer, BATCH_NORMS))
    return [(module_inspection.join([*path]), layer) for path, layer in layers if _running_statistics(layer)]


def _running_statistics(layer: nn.Module) -> list[Tensor]:
    found = (layer._buffers.get("running_mean"), layer._buffers.get("running_var"))
    return [each for each in found if each is not None and statistics.is_plain(each)]


def _read_unmoved(layer: nn.Module) -> Readout[bool]:
    initial = ((each == value).all() for value, each in enumerate(_running_statistics(layer)))
    return Readout(lambda *found: all(found), *initial)
