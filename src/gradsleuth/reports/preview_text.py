"""Render the batches of `gradsleuth batch` for a terminal, with training on the left and evaluation on the right."""

import base64
import itertools
import textwrap
from collections.abc import Iterator

from rich.cells import cell_len

from gradsleuth.facts.data.previews import BatchPreview, BatchRemark, ImageGrid, Preview, TextInput, TextSample
from gradsleuth.reports import preview_layout, text
from gradsleuth.reports.preview_layout import Cell, TokenUse
from gradsleuth.reports.text import Line

DEFAULT_WIDTH = 120  # The output has this many columns if it does not go to a terminal.
MIN_WIDTH, MIN_PAIR_WIDTH = 40, 80  # In fewer columns than the second, evaluation comes below training.
LONGEST_RUN = 24  # This many tokens are shown of a long run of trained or of ignored ones.
PICTURE_WIDTHS = 12, 18  # An image takes from this many columns to that many.

_GUTTER = " │ "
_ROLES = {
    TokenUse.TRAINED: "good",
    TokenUse.IGNORED: "faint",
    TokenUse.PADDED: "faint",
    TokenUse.PADDED_TARGET: "error",
    TokenUse.PLAIN: "",
}

Block = list[Line]


def report(preview: Preview, width: int = DEFAULT_WIDTH, *, pictures: bool = False) -> list[Line]:
    """With `pictures`, images are drawn in half blocks, which needs a terminal with colour."""
    width, lines = max(width, MIN_WIDTH), list[Line]()
    is_paired = bool(preview.training and preview.evaluation) and width >= MIN_PAIR_WIDTH
    column = (width - len(_GUTTER)) // 2 if is_paired else width
    for number, pair in enumerate(preview_layout.pairs(preview), 1):
        left, right = (
            [] if batch is None else list(_blocks(f"{kind} batch {number}", batch, column, pictures))
            for kind, batch in zip(("Training", "Evaluation"), pair, strict=True)
        )
        if is_paired and left and right:
            for blocks in itertools.zip_longest(left, right, fillvalue=Block()):
                lines += _beside(*blocks, column)
            lines.append([])
        else:
            for side in filter(None, (left, right)):
                lines += [*itertools.chain(*side), []]
    if marks := preview_layout.legend(preview):
        meanings = "   ".join(f"{use.value} {words}" for use, words in marks.items())
        lines += [[(f"{meanings}   · a space", "faint")], []]
    lines.append(text.headline(preview_layout.headline(preview)))
    lines += ([(f"  {each}", "warning")] for each in preview_layout.notes(preview))
    return lines + (text.indented(*preview.error.traceback.splitlines()) if preview.error else [])


def _beside(left: Block, right: Block, column: int) -> Iterator[Line]:
    for first, second in itertools.zip_longest(left, right, fillvalue=Line()):
        gap = " " * (column - sum(cell_len(words) for words, _ in first))
        yield [*first, (gap + (_GUTTER if second else _GUTTER.rstrip()), "faint"), *second]


def _blocks(title: str, batch: BatchPreview, width: int, pictures: bool) -> Iterator[Block]:
    """Yield the parts of a batch. Each starts on the same line as the other side's."""
    yield [[(title, "strong")], *_wrapped(preview_layout.call(batch), width), *_remarks(batch.remarks, width)]
    for is_target in (False, True):
        yield [
            line
            for tensor in batch.tensors
            if tensor.is_target is is_target
            for line in _tensor(f"{preview_layout.name(tensor)}: {preview_layout.shape(tensor)}", tensor.figures, width)
        ]
    for tokens in batch.texts:
        yield [[], *_wrapped(tokens.name, width, "strong"), *_remarks(tokens.remarks, width)]
        yield from ([[], *_wrapped(each.title, width), *_sample(tokens, each, width)] for each in tokens.samples)
    for grid in batch.grids:
        if pictures:
            yield [[], *_wrapped(f"{grid.name}: {grid.scale}", width), *_pictures(grid, width)]
        elif grid.labels:
            yield _wrapped(f"targets of the first images: {'; '.join(grid.labels)}", width)


def _tensor(heading: str, figures: list[BatchRemark], width: int) -> Block:
    if len(figures) == 1 and cell_len(whole := f"{heading}, {figures[0].words}") <= width and not figures[0].unusual:
        return _wrapped(whole, width)
    return _wrapped(heading, width) + _remarks(figures, width)


def _wrapped(words: str, width: int, role: str = "", first: str = "", rest: str = "  ") -> Block:
    lines = textwrap.wrap(text.harmless(words), width, initial_indent=first, subsequent_indent=rest)
    return [[(line, role)] for line in lines]


def _remarks(remarks: list[BatchRemark], width: int) -> Block:
    styles = {True: ("warning", "! "), False: ("", "  ")}
    return [line for each in remarks for line in _wrapped(each.words, width, *styles[each.unusual], rest="    ")]


def _sample(tokens: TextInput, sample: TextSample, width: int) -> Iterator[Line]:
    """Yield the inputs, the target below each, and its mark below that."""
    margin = len("target ")
    rows, room = list[list[tuple[Cell, int]]](), 0
    for cell in preview_layout.cells(tokens, sample, LONGEST_RUN):
        size = max(cell_len(cell.token), cell_len(cell.target), 1)
        if size > room:
            rows.append([])
            room = width - margin
        rows[-1].append((cell, size))
        room -= size + 1
    for row in rows:
        inputs = [
            (cell.token, size, "faint" if cell.use is TokenUse.PADDED or cell.is_gap else "") for cell, size in row
        ]
        parts = {"input": inputs}
        if tokens.has_targets:
            parts["target"] = [(cell.target, size, _ROLES[cell.use]) for cell, size in row]
        if any(cell.use is not TokenUse.PLAIN for cell, _ in row):
            parts[""] = [(cell.use.value * size, size, _ROLES[cell.use]) for cell, size in row]
        for name, spans in parts.items():
            padded = ((" " + words + " " * (size - cell_len(words)), role) for words, size, role in spans)
            yield [(name.ljust(margin - 1), "faint"), *padded]


def _pictures(grid: ImageGrid, width: int) -> Iterator[Line]:
    """Yield the images in rows, each with its label below. A character cell shows two pixels, one above the other."""
    across = max((width + 1) // (PICTURE_WIDTHS[0] + 1), 1)
    columns = min((width + 1) // min(across, 4) - 1, PICTURE_WIDTHS[1])
    across, height = (width + 1) // (columns + 1), min(max(round(columns * grid.height / grid.width / 2), 1), columns)
    for start in range(0, len(grid.pixels), across):
        images = [base64.b64decode(each) for each in grid.pixels[start : start + across]]
        for y in range(height):
            line: Line = []
            for image, x in itertools.product(images, range(columns)):
                top, bottom = (_colour(grid, image, x, 2 * y + half, columns, 2 * height) for half in (0, 1))
                line += [(" ", "")] * (x == 0 and bool(line)) + [("▀", f"{top} on {bottom}")]
            yield line
        if labels := [text.harmless(each) for each in grid.labels[start : start + across]]:
            fitted = (each if len(each) <= columns else f"{each[: columns - 1]}…" for each in labels)
            yield [(" ".join(each + " " * (columns - cell_len(each)) for each in fitted), "")]


def _colour(grid: ImageGrid, image: bytes, x: int, y: int, columns: int, rows: int) -> str:
    """Return the mean colour of the pixels in one of so many columns and rows."""
    left, top = x * grid.width // columns, y * grid.height // rows
    right, bottom = max((x + 1) * grid.width // columns, left + 1), max((y + 1) * grid.height // rows, top + 1)
    area = b"".join(image[3 * (row * grid.width + left) : 3 * (row * grid.width + right)] for row in range(top, bottom))
    return "#" + bytes(3 * sum(area[channel::3]) // len(area) for channel in range(3)).hex()
