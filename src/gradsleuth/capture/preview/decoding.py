"""Turn token ids into text, with the program's tokenizer or with a vocabulary that it holds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from gradsleuth.capture.data import tokens

MIN_SHARE = 0.5  # A vocabulary and an embedding belong together only if neither is under this share of the other.

_PADDING = ("<pad>", "[pad]", "<|pad|>", "<blank>")
_ENDS = ("<eos>", "[eos]", "</s>", "<end>", "<|endoftext|>")


class Decoder(NamedTuple):
    source: str
    """How the ids are shown, in words."""
    text: Callable[[int], str]
    end_ids: frozenset[int] = frozenset()
    padding_id: int | None = None


def find(model: nn.Module, rows: int) -> Decoder:
    """Return the decoder for an embedding with this many rows."""
    tokenizer = tokens.find_tokenizer(rows)
    special = tokens.vocabulary(model, tokenizer)
    if tokenizer is not None and rows >= MIN_SHARE * (size := _size(tokenizer)):
        text = functools.cache(lambda number: _piece(tokenizer, number) if 0 <= number < size else f"<id {number}>")
        return Decoder(f"decoded with {type(tokenizer).__name__}", text, special.ends, special.padding)
    tables = [table for thing in tokens.program_objects() if (table := _as_table(thing, rows))]
    largest = max(tables, key=len, default={})
    if not tables or any(len(each) == len(largest) and each != largest for each in tables):
        reason = "several vocabularies fit" if tables else "no tokenizer or vocabulary was found"
        return Decoder(f"shown as ids, since {reason}", str, special.ends, special.padding)
    ends = frozenset(number for number, word in largest.items() if word.lower() in _ENDS)
    padding = next((number for number, word in largest.items() if word.lower() in _PADDING), special.padding)
    source = f"decoded with the program's vocabulary of {len(largest):,} tokens"
    return Decoder(source, lambda number: largest.get(number, f"<id {number}>"), ends or special.ends, padding)


def _size(tokenizer: Any) -> int:
    if hasattr(tokenizer, "n_vocab"):
        return int(tokenizer.n_vocab)
    return len(tokenizer) if hasattr(tokenizer, "__len__") else int(tokenizer.get_vocab_size())


def _piece(tokenizer: Any, number: int) -> str:
    """Return one token's text. A token that is part of a character, or decodes to nothing, is given as it is stored."""
    try:
        text: str = tokenizer.decode([number])
    except KeyError:  # tiktoken has unused ids.
        return f"<id {number}>"
    names = ("convert_ids_to_tokens", "id_to_token", "id_to_piece", "decode_single_token_bytes")
    stored = next(getattr(tokenizer, name) for name in names if hasattr(tokenizer, name))
    return text if text and "\ufffd" not in text else str(stored(number))


def _as_table(thing: Any, rows: int) -> dict[int, str]:
    """Return the text of each id if this is a vocabulary for so many rows: a dict in either direction, or a list."""
    kind: Any = type(thing)
    if kind in (list, tuple, str) and kind.__len__(thing) == rows:
        pairs: list[tuple[Any, Any]] = list(enumerate(kind.__iter__(thing)))
    elif issubclass(kind, dict) and MIN_SHARE * rows <= dict.__len__(thing) <= rows:
        pairs = [pair[::-1] if type(pair[0]) is not int else pair for pair in dict.items(thing)]
    else:
        return {}
    if not all(type(number) is int and 0 <= number < rows and type(word) in (str, bytes) for number, word in pairs):
        return {}
    table = {number: word if type(word) is str else word.decode(errors="backslashreplace") for number, word in pairs}
    return table if len(set(table.values())) == len(pairs) else {}
