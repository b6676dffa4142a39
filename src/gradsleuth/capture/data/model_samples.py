"""Copy some of the samples of a model call to the CPU. Call everything here inside `values.unobserved`."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.capture.core import module_inspection, readings, statistics
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.object_inspection import local_variables
from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.data.batches import Batch

MAX_VARIABLES = 1000  # Labels are looked for among this many of the program's variables.


@dataclass(eq=False)
class Samples:
    """Every `stride`-th sample of one call."""

    batch: Batch
    stride: int
    input_readings: list[Readout[Tensor]]
    delivered_labels: list[Tensor]
    """The tensors that have one number for each of the call's samples, in its dataloader's batch."""
    output_reading: Readout[Tensor] | None = None
    labels: Tensor | None = None
    """A row for each sample."""

    @property
    def inputs(self) -> list[Tensor]:
        return [each.get() for each in self.input_readings]

    @property
    def outputs(self) -> Tensor | None:
        return None if self.output_reading is None else self.output_reading.get()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.inputs, self.outputs, self.labels) if each is not None)

    def set_outputs(self, output: Tensor) -> None:
        self.output_reading = Readout(Tensor.float, readings.copy_of(output[:: self.stride]))

    def position_of(self, labels: Tensor) -> int | None:
        """Return which of the `delivered_labels` holds these labels, or None if none does."""
        wanted = labels.reshape(-1).float()
        same = (torch.equal(each.reshape(-1).float(), wanted) for each in self.delivered_labels)
        return next((position for position, is_same in enumerate(same) if is_same), None)

    def set_labels(self, labels: Tensor) -> None:
        self.labels = labels.detach().reshape(self.batch.shape[0], -1)[:: self.stride].to(torch.float32, copy=True)


def inputs_of(batch: Batch, arguments: object) -> list[Tensor]:
    """Return the tensors among a call's arguments that have a row for each sample."""
    tensors = module_inspection.tensors_of(arguments)
    return [each for each in tensors if statistics.is_plain(each) and each.shape[:1] == batch.shape[:1]]


def output_of(batch: Batch, result: object) -> Tensor | None:
    """Return the first floating-point tensor in a call's result that has a row for each sample."""
    return next((each for each in inputs_of(batch, result) if each.is_floating_point()), None)


def take(batch: Batch, inputs: list[Tensor], delivered_labels: list[Tensor], elements: int) -> Samples:
    """Copy evenly spaced samples, with about this many elements in all."""
    stride = -(-sum(each.numel() for each in inputs) // elements)
    fitting = [each for each in delivered_labels if len(each) == batch.shape[0] and batch.shaped_as_delivered]
    return Samples(batch, stride, [readings.copy_of(each[::stride]) for each in inputs], fitting)


def labels_in_variables(samples: int) -> list[Tensor]:
    """Return a copy of the only array among the program's variables that has one number for each sample, if any.

    A program that gives a whole dataset to its model, and the predictions to scikit-learn, has its labels there.
    """
    frames = (frame for frame in outward(sys._getframe(1)) if authors[frame.f_code.co_filename] is Author.USER)
    variables = (each for frame in frames for each in (*local_variables(frame).values(), *frame.f_globals.values()))
    candidates = []
    for each in itertools.islice(variables, MAX_VARIABLES):
        kind = type(each)
        is_array = (kind.__module__, kind.__name__) == ("numpy", "ndarray") and each.dtype.kind in "biuf"
        if (is_array or (kind is Tensor and statistics.is_plain(each))) and each.shape in ((samples,), (samples, 1)):
            candidates.append(torch.tensor(each.tolist(), dtype=torch.float32, device="cpu") if is_array else each)
    found = [each.detach().reshape(-1).to(torch.float32, copy=True) for each in readings.on_host(*candidates)]
    return found[:1] if all(each.equal(found[0]) for each in found[1:]) else []
