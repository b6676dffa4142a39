"""What `gradsleuth batch` shows. Unlike every other fact, these hold the user's data, so none may enter a record."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.facts.findings import InternalError

PREVIEW_FILES = "preview-*.json"
BATCHES = 2  # This many batches of each kind are shown by default, which is enough to see that they differ.
TEXTS, IMAGES = 2, 8  # This many samples of a batch are shown by default.
WAIT_SECONDS = 60.0  # By default, an evaluation is awaited for this long after the training batches.
MAX_BATCHES, MAX_SAMPLES = 32, 256  # More would make a page that a browser is slow to open.


@dataclass
class BatchRemark:
    words: str
    unusual: bool = False


@dataclass
class TensorFigures:
    name: str
    is_target: bool
    shape: list[int]
    dtype: str
    figures: list[BatchRemark]


@dataclass
class TextSample:
    title: str
    tokens: list[str]
    targets: list[str | None]
    """For each position, what the loss compares its prediction with, or None if the loss ignores it."""
    padded: list[bool]


@dataclass
class TextInput:
    name: str
    has_targets: bool
    """Whether the loss has targets for single positions, as it has not for a classifier or an encoder."""
    remarks: list[BatchRemark]
    samples: list[TextSample]


@dataclass
class ImageGrid:
    name: str
    width: int
    height: int
    pixels: list[str]
    """The RGB bytes of each image, row by row, in Base64."""
    labels: list[str]
    scale: str


@dataclass
class BatchPreview:
    model: str
    place: str
    """The user's line that calls the model."""
    train_mode: bool
    step: int
    """The number of backward passes before the call."""
    remarks: list[BatchRemark] = field(default_factory=list)
    tensors: list[TensorFigures] = field(default_factory=list)
    texts: list[TextInput] = field(default_factory=list)
    grids: list[ImageGrid] = field(default_factory=list)


@dataclass
class Preview:
    training: list[BatchPreview] = field(default_factory=list)
    evaluation: list[BatchPreview] = field(default_factory=list)
    is_complete: bool = False
    """Whether all the batches that were asked for are here."""
    has_all_training: bool = False
    is_cut: bool = False
    """Whether an epoch or an evaluation was cut short."""
    ranks: int = 1
    error: InternalError | None = None
    notes: list[str] = field(default_factory=list)
    """What the reader has to know about the whole run, such as why there is no evaluation."""
