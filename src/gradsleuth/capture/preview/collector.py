"""Keep the first training batches and the first evaluation batches, in the form in which they are shown."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from torch import Tensor

from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.preview import arguments, decoding, figures, texts
from gradsleuth.capture.preview.calls import CallFollower, FollowedCall
from gradsleuth.facts.data import previews
from gradsleuth.facts.data.previews import BatchPreview, BatchRemark, Preview, TensorFigures

MIN_COMPARED = 256  # With fewer values than this, the scales of two batches may differ by chance.
SCALE_FACTOR = 2.0  # Augmentation changes an input's standard deviation by less than this factor.
MAX_GRIDS = 3  # At most this many tensors of one batch are drawn.

_OF_TOKENS = re.compile(r"ids|labels|idx|seq")


class PreviewCollector:
    def __init__(self, batches: int, samples: int | None, on_change: Callable[[Preview], None]) -> None:
        self.preview, self.calls = Preview(), CallFollower(self._on_calls)
        self._batches, self._samples, self._on_change = batches, samples, on_change
        self._evaluations: list[BatchPreview] = []
        self._doubtful: list[BatchPreview] = []
        """Calls that may only find a shape or draw a sample. They are shown if nothing else evaluates."""
        self._decoders: dict[int, decoding.Decoder] = {}
        self._training_scales: dict[str, tuple[float, float]] = {}
        """The mean and the standard deviation of each input of the first training batch."""
        self._evaluation_scales: list[tuple[TensorFigures, float, float]] = []
        """The same for the inputs of evaluations, until there is a training batch to compare them with."""

    def install(self, patches: Patches) -> None:
        self.calls.install(patches)

    def _on_calls(self, calls: list[FollowedCall]) -> None:
        preview, is_changed = self.preview, False
        for call in calls:
            is_evaluation = call.has_targets or (call.step > 0 and not call.train_mode)
            kept = preview.training if call.trains else self._evaluations if is_evaluation else self._doubtful
            if len(kept) < self._batches and (call.trains or not call.is_generating):
                kept.append(self._describe(call))
                is_changed = True
        self._compare_scales()
        preview.evaluation = self._evaluations or self._doubtful
        preview.has_all_training = len(preview.training) >= self._batches
        # An evaluation that has fewer batches is over when the training goes on.
        is_over = bool(self._evaluations) and self.calls.steps > self._evaluations[-1].step + 1
        self.calls.wants_training = not preview.has_all_training
        self.calls.wants_evaluation = len(self._evaluations) < self._batches and not is_over
        is_complete = not (self.calls.wants_training or self.calls.wants_evaluation)
        if is_changed or is_complete != preview.is_complete:
            preview.is_complete = is_complete
            self._on_change(preview)

    def _compare_scales(self) -> None:
        while self.preview.training and self._evaluation_scales:
            tensor, mean, std = self._evaluation_scales.pop()
            usual_mean, usual_std = self._training_scales.get(tensor.name, (mean, std))
            low, high = sorted((std, usual_std))
            if high > SCALE_FACTOR * low or abs(mean - usual_mean) > high:
                words = f"in training, this has mean {usual_mean:.3g} and std {usual_std:.3g}"
                tensor.figures.append(BatchRemark(words, unusual=True))

    def _describe(self, call: FollowedCall) -> BatchPreview:
        place = f"{call.site.file.removeprefix(os.getcwd() + os.sep)}:{call.site.line}" if call.site else ""
        batch = BatchPreview(type(arguments.unwrapped(call.model)).__name__, place, call.train_mode, call.step)
        targets, names = _targets(call), call.class_names
        labels = next(filter(None, (figures.labels(each, names) for each in targets.values())), [])
        for tokens in call.tokens:
            if (rows := tokens.vocabulary_size) not in self._decoders:
                self._decoders[rows] = decoding.find(call.model, rows)
            batch.texts.append(
                texts.describe(call, tokens, self._decoders[rows], labels, self._samples or previews.TEXTS)
            )
        if any(each.has_targets for each in batch.texts):
            targets = {name: each for name, each in targets.items() if each.is_floating_point()}
        elif not call.has_targets:
            batch.remarks.append(BatchRemark(_why_no_target(call)))
        token_names = {each.name for each in call.tokens}
        for is_target, tensors in ((False, call.inputs), (True, targets)):
            for name, tensor in tensors.items():
                images = figures.as_images(tensor, name)
                are_tokens = (
                    not is_target and tensor.ndim and call.tokens and (name in token_names or _OF_TOKENS.search(name))
                )
                remarks = list(figures.figures(tensor, images, None if are_tokens else names if is_target else {}))
                dtype = str(tensor.dtype).removeprefix("torch.")
                batch.tensors.append(TensorFigures(name, is_target, list(tensor.shape), dtype, remarks))
                if not is_target and tensor.is_floating_point() and tensor.numel() >= MIN_COMPARED:
                    scale = float(tensor.double().mean()), float(tensor.double().std(correction=0))
                    if call.trains:
                        self._training_scales.setdefault(name, scale)
                    else:
                        self._evaluation_scales.append((batch.tensors[-1], *scale))
                if images is not None and len(batch.grids) < MAX_GRIDS:
                    batch.grids.append(figures.grid(name, images, labels, self._samples or previews.IMAGES))
        return batch


def _targets(call: FollowedCall) -> dict[str, Tensor]:
    """Return the best evidence of what the result was compared with, by a name that says where that happened."""
    found = [(f"of {re.sub(r'(2d)?_forward|_nd', '', name)}", each) for name, each in call.targets]
    found = found or [(f"in {name.strip('_')} with the output", each) for name, each in call.operands]
    found = found or [(f"{name} of the dataloader", each) for name, each in call.also_loaded.items()]
    names = [name for name, _ in found]
    return {f"{name} ({i + 1})" if names.count(name) > 1 else name: each for i, (name, each) in enumerate(found)}


def _why_no_target(call: FollowedCall) -> str:
    if call.trains:
        given = any("label" in name for name in call.inputs)
        return "gradsleuth could not follow the labels into the loss" if given else "no target was seen in the loss"
    doubt = ", so this may not be an evaluation" if call.train_mode or not call.step else ""
    return f"no tensor was compared with the output{doubt}"
