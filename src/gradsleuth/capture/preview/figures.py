"""Describe a tensor of a batch by its range and its classes, and draw it if it holds images."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradsleuth.facts.data.previews import BatchRemark, ImageGrid
from gradsleuth.facts.units import counted

MAX_CLASSES = 12  # The counts of at most this many classes are listed.
MAX_COLUMNS = 8  # The means of at most this many channels or columns are listed.
MIN_SIDE, MIN_GREY_SIDE = 4, 16  # Smaller tables are not taken for images, with an axis of channels and without one.
MAX_SIDE = 128  # An image is scaled down to this many pixels.
MNIST_SIDE = 28  # Rows of this many squared values are drawn, as flattened digits.
MAX_LABEL_VALUES = 4  # A label shows at most this many numbers.

_CHANNELS = (1, 3, 4)


def as_images(tensor: Tensor, name: str) -> Tensor | None:
    """Return the tensor with the axes (sample, channel, height, width) if it has the shape of images."""
    shape = tensor.shape
    if tensor.ndim == 4 and shape[1] in _CHANNELS and min(shape[2:]) >= MIN_SIDE:
        images = tensor
    elif tensor.ndim == 4 and shape[3] in _CHANNELS and min(shape[1:3]) >= MIN_SIDE:
        images = tensor.permute(0, 3, 1, 2)
    elif tensor.ndim == 3 and name.endswith("]") and shape[0] in _CHANNELS and min(shape[1:]) >= MIN_GREY_SIDE:
        images = tensor[None]  # A detector takes a list of images.
    elif tensor.ndim == 3 and shape[1] == shape[2] >= MIN_GREY_SIDE:
        images = tensor[:, None]
    elif tensor.ndim == 2 and shape[1] == MNIST_SIDE**2 and tensor.is_floating_point():
        images = tensor.reshape(-1, 1, MNIST_SIDE, MNIST_SIDE)
    else:
        return None
    is_attention_mask = "mask" in name and ("att" in name or tensor.dtype is torch.bool)
    return None if is_attention_mask or tensor.is_complex() or not tensor.numel() else images


def figures(tensor: Tensor, images: Tensor | None, class_names: dict[int, str] | None) -> Iterator[BatchRemark]:
    """Yield what is worth knowing of the values. Without `class_names`, integers get only their range."""
    if not tensor.numel():
        return
    numbers = tensor.abs().double() if tensor.is_complex() else tensor.double()
    finite = numbers[numbers.isfinite()]
    if len(finite) < numbers.numel():
        yield BatchRemark(
            f"{numbers.numel() - len(finite):,} of {numbers.numel():,} values are not finite", unusual=True
        )
    if not len(finite):
        return
    is_whole = bool((finite == finite.round()).all())
    low, high = (f"{int(each):,}" if is_whole and abs(each) < 1e15 else f"{each:.3g}" for each in finite.aminmax())
    if finite.min() == finite.max():
        yield BatchRemark(f"{'the value' if len(finite) == 1 else 'all are'} {low}")
        return
    extent = f"{'magnitudes ' * tensor.is_complex()}from {low} to {high}"
    if is_whole and (images is None or images.shape[1] == 1):
        classes, counts = finite.unique(return_counts=True)
        if len(classes) <= MAX_CLASSES or not (tensor.is_floating_point() or images is not None):
            yield BatchRemark(extent + ("" if class_names is None else f", {_counts(classes, counts, class_names)}"))
            return
    yield BatchRemark(f"{extent}, mean {finite.mean():.3g}, std {finite.std(correction=0):.3g}")
    table, part = (tensor, "column") if images is None else (images, "channel")
    if not tensor.is_complex() and (images is not None or tensor.ndim == 2) and 1 < table.shape[1] <= MAX_COLUMNS:
        columns = table.double().transpose(0, 1).flatten(1)
        yield BatchRemark(f"{part} means {_listed(columns.mean(1))}")
        yield BatchRemark(f"{part} stds {_listed(columns.std(1, correction=0))}")


def _counts(classes: Tensor, counts: Tensor, names: dict[int, str]) -> str:
    commonest = counts.argsort(descending=True, stable=True)[:MAX_CLASSES].sort().values
    pairs = zip(classes[commonest].long().tolist(), counts[commonest].tolist(), strict=True)
    listed = ", ".join(f"{_class(number, names)}: {count:,}" for number, count in pairs)
    return (
        f"counts {listed}" if len(classes) <= MAX_CLASSES else f"{counted(len(classes), 'value')}, most often {listed}"
    )


def _class(number: int, names: dict[int, str]) -> str:
    return f"{number} {names[number]}" if number in names else str(number)


def _listed(numbers: Iterable[Tensor]) -> str:
    return ", ".join(f"{float(each):.3g}" for each in numbers)


def labels(target: Tensor, class_names: dict[int, str]) -> list[str]:
    """Return a few words for each row of a target, or no list if the rows are too large for that."""
    if target.ndim not in (1, 2) or not target.numel() or target.is_complex():
        return []
    rows = target.reshape(len(target), -1).double()
    if rows.shape[1] == 1 and not target.is_floating_point():
        return [_class(int(each), class_names) for each in rows[:, 0]]
    is_binary, is_soft = ((rows == 0) | (rows == 1)).all(), (rows >= 0).all() and (rows.sum(1) - 1).abs().max() < 0.01
    if rows.shape[1] > 1 and is_binary:
        return [
            ", ".join(_class(int(i), class_names) for i in row.nonzero()[:MAX_LABEL_VALUES]) or "none" for row in rows
        ]
    if rows.shape[1] > 1 and is_soft:
        return [f"{_class(int(row.argmax()), class_names)} ({row.max():.2g})" for row in rows]
    return [_listed(row) for row in rows] if rows.shape[1] <= MAX_LABEL_VALUES else []


def grid(name: str, images: Tensor, captions: list[str], count: int) -> ImageGrid:
    """Draw the first images. Their own range becomes black to white, so the figures alone show their scale."""
    shown = images[:count, :3].float()
    finite = shown[shown.isfinite()]
    low, high = map(float, finite.aminmax()) if len(finite) else (0.0, 0.0)
    shown = ((shown - low) / (high - low or 1)).nan_to_num(0, 1, 0)
    if (factor := MAX_SIDE / max(shown.shape[2:])) < 1:
        height, width = (max(round(side * factor), 1) for side in shown.shape[2:])
        shown = torch.nn.functional.adaptive_avg_pool2d(shown, (height, width))
    rgb = (shown * 255).round().clamp(0, 255).byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    pixels = [base64.b64encode(bytes(each.flatten().tolist())).decode() for each in rgb]
    scale = f"{len(rgb)} of {len(images):,}, drawn with {low:.3g} as black and {high:.3g} as white"
    return ImageGrid(
        name, rgb.shape[2], rgb.shape[1], pixels, captions[:count] if len(captions) == len(images) else [], scale
    )
