"""The run trace's format: how sketches, readings and operations are packed. docs/compare.md describes it."""

import base64
import math
import struct
import sys
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

from gradsleuth.facts.findings import Place
from gradsleuth.facts.run_trace import Sketch, TracedCalls, TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase
from gradsleuth.record.entries import MAX_NUMBER, Entry, json_safe

TRACE_FORMAT = 1
TRACE_FILES = "trail-*.jsonl"
MAX_COLUMN_LENGTH = 1 << 16  # A column with more numbers is damaged. The writer puts a few thousand in one at most.
MAX_READINGS = 1 << 21  # A run trace with more is damaged. Readings are thinned, so none has a quarter as many.
UNREAD = -0.0
"""In a column, this stands for a number that was not read. A real zero is always written without a sign."""

_FLAGS = {"in_place": "i", "random": "r", "differentiated": "d", "root": "l"}
_COUNTS = ("step", "line", "layers", "training_layers", "samples")


def pack_column(numbers: Sequence[float]) -> str:
    """Return the numbers as compressed float32 values in Base64."""
    return base64.b64encode(zlib.compress(_floats(numbers), 1)).decode()


def unpack_column(text: str) -> list[float | None]:
    unpacker = zlib.decompressobj()
    packed = unpacker.decompress(base64.b64decode(text), 4 * MAX_COLUMN_LENGTH)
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
    """Return the fields of a tape's entry. Tensors, lines and modules are written once, and referred to by index."""
    tensors: dict[tuple[Any, ...], int] = {}
    places: dict[tuple[Any, ...], int] = {}

    def index_of(each: TracedTensor) -> int:
        return tensors.setdefault((each.shape, each.dtype, each.name, each.origin, each.sketch), len(tensors))

    def row(each: TracedOperation) -> list[Any]:
        place = each.place or Place("", 0)
        where = places.setdefault((place.file, place.line, place.source, each.module), len(places))
        flags = "".join(letter for name, letter in _FLAGS.items() if getattr(each, name))
        operands = [*map(index_of, each.inputs)], [*map(index_of, each.outputs)]
        return [each.name, each.phase.name.lower(), flags, where, [*map(json_safe, each.arguments)], *operands]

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
            raise ValueError("an argument is neither a number nor text")
        read, written = ([tensors[index] for index in indices] for indices in (inputs, outputs))
        operation = TracedOperation(
            str(name), Phase[phase.upper()], tuple(arguments), read, written, module=str(module)
        )
        operation.place = Place(str(file), int(line), source=str(source)) if file else None
        for flag, letter in _FLAGS.items():
            setattr(operation, flag, letter in flags)
        operations.append(operation)
    return operations


def pack_calls(calls: TracedCalls) -> Entry:
    tensors = [[each.shape, each.dtype, "", None, pack_sketch(each.sketch)] for each in calls.inputs + calls.outputs]
    places = [[place.file, place.line, place.source, ""] for place in calls.places]
    plain = {name: getattr(calls, name) for name in (*_COUNTS, "evaluates", "digest", "whole")}
    return plain | {"places": places, "tensors": tensors, "inputs": len(calls.inputs)}


def unpack_calls(entry: Entry) -> TracedCalls:
    tensors, inputs = [unpack_operand(*row[:5]) for row in entry["tensors"]], bounded_int(entry["inputs"])
    places = [Place(str(row[0]), bounded_int(row[1]), source=str(row[2])) for row in entry["places"]]
    step, line, layers, training, samples = (bounded_int(entry[name]) for name in _COUNTS)
    digest = None if entry["digest"] is None else bounded_int(entry["digest"])
    given, returned, evaluates = tensors[:inputs], tensors[inputs:], bool(entry["evaluates"])
    whole = bool(entry["whole"])
    return TracedCalls(step, line, places, given, returned, evaluates, layers, training, samples, digest, whole)


def unpack_operand(shape: list[int], dtype: str, name: str, origin: int | None, sketch: str | None) -> TracedTensor:
    origin = None if origin is None else int(origin)
    return TracedTensor(tuple(map(bounded_int, shape)), str(dtype), str(name), origin, unpack_sketch(sketch))


def bounded_int(value: Any) -> int:
    """Return a value that was read as an integer. Raise ValueError if it is too large for a count or a size."""
    if abs(number := int(value)) > MAX_NUMBER:
        raise ValueError("a number is too large")
    return number


def is_plain(value: Any) -> bool:
    """Return whether a value that was read is None, a string, or a number within the range of a float."""
    return value is None or type(value) is str or (isinstance(value, int | float) and abs(value) <= sys.float_info.max)


def _floats(numbers: Sequence[float]) -> bytes:
    # A number beyond the range of float32 makes `struct` raise, whereas `array` turns it into infinity.
    return struct.pack(f"<{len(numbers)}f", *array("f", numbers))
