"""The trail's format: how sketches, readings and operations are packed. docs/compare.md describes it."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

from gradsleuth.facts.findings import Place
from gradsleuth.facts.run_trace import Plain, Sketch, TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase
from gradsleuth.record.entries import Entry
from gradsleuth.record.shapes import is_plain, whole

TRAIL_FORMAT = 1
TRAIL_FILES = "trail-*.jsonl"
LONGEST_COLUMN = 1 << 16  # Numbers. None is written with more than a few thousand.
MAX_READINGS = 1 << 21  # In a trail. They are thinned as a run goes on, so none has a quarter as many.
UNREAD = -0.0
"""Stands in a column for a number that was not read. A real zero is always written without a sign."""

_FLAGS = {"in_place": "i", "random": "r", "differentiated": "d", "root": "l"}


def pack_column(numbers: Sequence[float]) -> str:
    return base64.b64encode(zlib.compress(_floats(numbers), 1)).decode()


def unpack_column(text: str) -> list[float | None]:
    unpacker = zlib.decompressobj()
    packed = unpacker.decompress(base64.b64decode(text), 4 * LONGEST_COLUMN)
    if not unpacker.eof:
        raise ValueError("a column is cut, or longer than any that is written")
    numbers = (number for (number,) in struct.iter_unpack("<f", packed))
    return [None if number == 0 and math.copysign(1, number) < 0 else number for number in numbers]


def pack_sketch(sketch: Sketch | None) -> str | None:
    if sketch is None:
        return None
    return base64.b64encode(struct.pack("<I", sketch.digest) + _floats((sketch.norm, *sketch.sums))).decode()


def unpack_sketch(text: str | None) -> Sketch | None:
    if text is None:
        return None
    packed = base64.b64decode(text)
    digest, norm, *sums = struct.unpack(f"<If{len(packed) // 4 - 2}f", packed)
    return Sketch(digest, norm, tuple(sums))


def pack_operations(operations: list[TracedOperation]) -> Entry:
    """Tensors, lines and modules are each written once, and referred to by number."""
    tensors: dict[tuple[Any, ...], int] = {}
    places: dict[tuple[Any, ...], int] = {}

    def refer(each: TracedTensor) -> int:
        return tensors.setdefault((each.shape, each.dtype, each.name, each.origin, each.sketch), len(tensors))

    def row(each: TracedOperation) -> list[Any]:
        place = each.place or Place("", 0)
        where = places.setdefault((place.file, place.line, place.source, each.module), len(places))
        flags = "".join(letter for name, letter in _FLAGS.items() if getattr(each, name))
        operands = [*map(refer, each.inputs)], [*map(refer, each.outputs)]
        return [each.name, each.phase.name.lower(), flags, where, [*map(plain, each.arguments)], *operands]

    rows = [row(each) for each in operations]
    return {"places": [*places], "tensors": [[*key[:-1], pack_sketch(key[-1])] for key in tensors], "operations": rows}


def unpack_operations(entry: Entry) -> list[TracedOperation]:
    tensors = [unpack_operand(*row[:5]) for row in entry["tensors"]]
    if not all(each.origin is None or 0 <= each.origin < len(entry["operations"]) for each in tensors):
        raise ValueError("a tensor comes from no operation")
    operations = []
    for name, phase, flags, where, arguments, inputs, outputs, *_ in entry["operations"]:
        file, line, source, module = entry["places"][where][:4]
        if not all(map(is_plain, arguments)):
            raise ValueError("an argument is no number or text")
        operation = TracedOperation(
            str(name),
            Phase[phase.upper()],
            tuple(arguments),
            [tensors[index] for index in inputs],
            [tensors[index] for index in outputs],
            module=str(module),
            place=Place(str(file), int(line), source=str(source)) if file else None,
        )
        for flag, letter in _FLAGS.items():
            setattr(operation, flag, letter in flags)
        operations.append(operation)
    return operations


def unpack_operand(shape: list[int], dtype: str, name: str, origin: int | None, sketch: str | None) -> TracedTensor:
    origin = None if origin is None else int(origin)
    return TracedTensor(tuple(map(whole, shape)), str(dtype), str(name), origin, unpack_sketch(sketch))


def plain(value: Plain) -> Plain:
    """JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _floats(numbers: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(numbers)}f", *array("f", numbers))  # An array makes infinity of what is too large.
