"""What the terminal and the page of `gradsleuth batch` have in common: their words, and which tokens they show."""

import enum
import itertools
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradsleuth.facts.data.previews import BatchPreview, Preview, TensorFigures, TextInput, TextSample
from gradsleuth.facts.units import counted

MAX_TOKEN_LENGTH = 24  # A longer token is cut to this many characters.
MAX_PADDING = 3  # A longer run of the same padding is shown as its first token and a count.
RUNS_SHOWN = 4  # A sample shows at most as many tokens as this many of the longest runs have.

_INVISIBLE = ("Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp", "Zs")


class TokenUse(enum.Enum):
    """What the loss does with a position. The value is its mark in the terminal."""

    TRAINED = "^"
    IGNORED = "-"
    PADDED = "~"
    PADDED_TARGET = "!"
    PLAIN = " "
    """The loss has no targets for single positions."""


class Cell(NamedTuple):
    token: str
    target: str
    use: TokenUse
    is_gap: bool = False
    """Whether this stands for tokens that are left out."""


def headline(preview: Preview) -> str:
    return (
        f"{counted(len(preview.training), 'training batch')} and {counted(len(preview.evaluation), 'evaluation batch')}"
    )


def notes(preview: Preview) -> list[str]:
    error = [f"gradsleuth stopped at an error of its own: {preview.error.message}"] if preview.error else []
    return error + preview.notes


def pairs(preview: Preview) -> list[tuple[BatchPreview | None, BatchPreview | None]]:
    return list(itertools.zip_longest(preview.training, preview.evaluation))


def call(batch: BatchPreview) -> str:
    when = f"after {counted(batch.step, 'step')}" if batch.step else "before the first step"
    place = f" at {batch.place}" if batch.place else ""
    return f"{batch.model}{place}, in {'train' if batch.train_mode else 'eval'} mode, {when}"


def name(tensor: TensorFigures) -> str:
    return f"target {tensor.name}" if tensor.is_target else tensor.name


def shape(tensor: TensorFigures) -> str:
    return f"{tensor.dtype} {tensor.shape}"


def legend(preview: Preview) -> dict[TokenUse, str]:
    """Return the meaning of each mark, if any batch has marks."""
    texts = [text for batch in (*preview.training, *preview.evaluation) for text in batch.texts]
    if not any(text.has_targets for text in texts):
        return {TokenUse.PADDED: "padded"} if texts else {}
    samples = (sample for text in texts for sample in text.samples)
    is_needed = any(TokenUse.PADDED_TARGET in _uses(sample, has_targets=True) for sample in samples)
    meanings = {
        TokenUse.TRAINED: "trained or scored",
        TokenUse.IGNORED: "ignored by the loss",
        TokenUse.PADDED: "padded",
    }
    return meanings | ({TokenUse.PADDED_TARGET: "padded, but has a target"} if is_needed else {})


def cells(text: TextInput, sample: TextSample, longest_run: int) -> list[Cell]:
    """Return a sample's tokens. Only the middle of a long run is left out, so that each change of use is seen."""
    uses = _uses(sample, has_targets=text.has_targets)
    tokens = zip(sample.tokens, sample.targets, uses, strict=True)
    every = [Cell(visible(token), "" if target is None else visible(target), use) for token, target, use in tokens]
    kept: list[Cell | list[Cell]] = []
    for use, group in itertools.groupby(every, key=lambda cell: cell.use):
        run = list(group)
        if use in (TokenUse.PADDED, TokenUse.PADDED_TARGET) and len(run) > MAX_PADDING and len(set(run)) == 1:
            kept += [run[0], run[1:]]
        else:
            kept += _without_middle(run, longest_run)
    return [each if isinstance(each, Cell) else _gap(each) for each in _without_middle(kept, RUNS_SHOWN * longest_run)]


def _without_middle(items: list[Any], most: int) -> list[Any]:
    half = most // 2
    return items if len(items) <= most + half else [*items[:half], items[half:-half], *items[-half:]]


def _gap(left_out: list[Any]) -> Cell:
    inner = [cell for each in left_out for cell in (each if isinstance(each, list) else [each])]
    uses = {cell.use for cell in inner}
    return Cell(f"({len(inner):,} more)", "", uses.pop() if len(uses) == 1 else TokenUse.PLAIN, is_gap=True)


def _uses(sample: TextSample, *, has_targets: bool) -> Iterator[TokenUse]:
    for target, is_padded in zip(sample.targets, sample.padded, strict=True):
        if is_padded:
            yield TokenUse.PADDED if target is None else TokenUse.PADDED_TARGET
        else:
            yield TokenUse.TRAINED if target is not None else TokenUse.IGNORED if has_targets else TokenUse.PLAIN


def visible(token: str) -> str:
    """Return a token with a dot for each space, and an escape for each control or invisible character."""
    parts = ("·" if c == " " else ascii(c)[1:-1] if unicodedata.category(c) in _INVISIBLE else c for c in token)
    text = "".join(parts) or "''"
    return text if len(text) <= MAX_TOKEN_LENGTH else f"{text[: MAX_TOKEN_LENGTH - 1]}…"
