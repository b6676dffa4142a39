"""Find the token ids in a model's call, and the program's tokenizer, without running any of the program's code."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import module_inspection, statistics
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.object_inspection import AttributeLayout, local_variables
from gradsleuth.facts.data.tokens import Vocabulary

MAX_OBJECTS = 2000  # At most this many of the program's objects are looked at in one search.
DEPTH = 2  # Attributes are followed this far from a variable, as in `trainer.data_collator.tokenizer`.

_INTEGERS = (torch.int64, torch.int32)
_NAMED = ("attention_mask", "position_ids", "labels", "shift_labels")
_HOLDERS = ("Trainer", "Collator", "Processor", "LightningModule", "DataModule", "DataLoader")
_TOKENIZERS = {
    ("transformers", "PreTrainedTokenizerBase"),
    ("tokenizers", "Tokenizer"),
    ("tiktoken", "Encoding"),
    ("sentencepiece", "SentencePieceProcessor"),
}


@dataclass
class TokenArguments:
    """The tensors of one model call that describe its tokens. All but `sequences` go by Hugging Face's names."""

    sequences: list[Tensor]
    """The integer or boolean arguments with two axes and none of the names below. `input_ids` comes first."""
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    labels: Tensor | None = None
    shift_labels: Tensor | None = None

    @property
    def ids(self) -> Tensor:
        return self.sequences[0]


def token_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> TokenArguments | None:
    """Return the tokens among a call's arguments, or in a dict that is one. Call this inside `values.unobserved`."""
    pairs: list[tuple[object, Any]] = []
    for name, value in (*((None, each) for each in args), *kwargs.items()):
        inner = vars(value).get("data") if issubclass(type(value), collections.UserDict) else value
        if issubclass(type(inner), dict) and dict.__len__(inner) <= module_inspection.MAX_CONTAINER_LENGTH:
            pairs += dict.items(inner)
        else:
            pairs += [(name, each) for each in module_inspection.tensors_of(value, 1)]
    tables = [
        (name if type(name) is str else "", value)
        for name, value in pairs
        if issubclass(type(value), Tensor) and statistics.is_plain(value) and value.dim() == 2
    ]
    others = [(name, each) for name, each in tables if name not in _NAMED and each.dtype in (*_INTEGERS, torch.bool)]
    others.sort(key=lambda pair: (pair[0] != "input_ids", pair[1].dtype is torch.bool))
    if not others or others[0][1].dtype is torch.bool:
        return None
    return TokenArguments([each for _, each in others], **{name: each for name, each in tables if name in _NAMED})


def embedding_rows(model: nn.Module, highest_id: int = 0) -> int | None:
    """Return the number of rows of the model's first embedding that has a row for this id."""
    layers = (layer for _, layer in module_inspection.tree(model) if issubclass(type(layer), nn.Embedding))
    return next((rows for layer in layers if (rows := vars(layer).get("num_embeddings", 0)) > highest_id), None)


def program_objects() -> Iterator[object]:
    """Yield the variables of the user's running code, and then what its own objects and its trainer hold."""
    level: list[object] = []
    for frame in outward(sys._getframe(1)):
        if authors[frame.f_code.co_filename] is Author.USER:
            level += [*local_variables(frame).values(), *list(frame.f_globals.values())]
    seen: set[int] = set()
    layouts: dict[int, AttributeLayout | None] = {}
    for _ in range(DEPTH + 1):
        things, level = level, []
        for thing in things:
            if id(thing) in seen or len(seen) >= MAX_OBJECTS:
                continue
            seen.add(id(thing))
            yield thing
            if id(kind := type(thing)) not in layouts:
                layout = AttributeLayout(kind)
                holds = layout.file or any(word in name for _, name in _class_names(thing) for word in _HOLDERS)
                layouts[id(kind)] = layout if holds else None
            if (known := layouts[id(kind)]) is not None:
                level += known.members(thing).values()


def find_tokenizer(rows: int | None = None) -> Any:
    """Return a tokenizer of transformers, tokenizers, tiktoken or sentencepiece that the program holds, or None.

    Those libraries are preferred in that order. Among several, the one whose size is nearest to `rows` is chosen.
    """
    if not any(library in sys.modules for library, _ in _TOKENIZERS):
        return None
    found = [thing for thing in program_objects() if not _TOKENIZERS.isdisjoint(_class_names(thing))]
    found = [each for each in found if _is_of_transformers(each)] or found
    return min(found, key=lambda each: abs((_size(each) or 0) - (rows or 0)), default=None)


def vocabulary(model: nn.Module, tokenizer: Any) -> Vocabulary:
    """Return the special ids. Those of a config count only if the model's embedding has a row for them."""
    rows, named, special = embedding_rows(model) or 0, dict[str, list[int]](), set[int]()
    encoder_decoder = False
    holders = (vars(layer) for path, layer in module_inspection.tree(model) if len(path) <= DEPTH + 1)
    configs = [each[key] for each in holders for key in ("generation_config", "config") if key in each]
    for config in configs:
        settings = AttributeLayout(type(config)).members(config)
        encoder_decoder |= settings.get("is_encoder_decoder") is True
        for name in ("bos", "eos", "pad"):
            given = settings.get(f"{name}_token_id")
            ids = given if type(given) is list else [given]
            named.setdefault(name, []).extend(each for each in ids if type(each) is int and 0 <= each < rows)
    if tokenizer is not None and _is_of_transformers(tokenizer):
        backend, added = _backend(tokenizer), vars(tokenizer).get("_added_tokens_encoder", {})
        special.update(backend.get_added_tokens_decoder() if backend is not None else added.values())
        for name in ("cls", "bos", "eos", "pad"):
            token = vars(tokenizer).get("_special_tokens_map", {}).get(f"{name}_token")
            look_up = added.get if backend is None else backend.token_to_id
            if token is not None and (number := look_up(str(token))) is not None:
                named.setdefault("bos" if name == "cls" else name, []).insert(0, number)
                special.add(number)
    start, padding = (next(iter(named.get(name, ())), None) for name in ("bos", "pad"))
    ends = frozenset(named.get("eos", ()))
    return Vocabulary(_size(tokenizer), start, ends, padding, frozenset(special), rows, encoder_decoder)


def holds_uint16() -> bool:
    """Return whether the program holds a NumPy array or a tensor of uint16."""
    numpy: Any = sys.modules.get("numpy")
    return any(
        (type(thing) is Tensor and thing.dtype is torch.uint16)
        or (numpy and issubclass(type(thing), numpy.ndarray) and numpy.ndarray.dtype.__get__(thing) == "uint16")
        for thing in program_objects()
    )


def _class_names(thing: object) -> list[tuple[str, str]]:
    """Return the library and the name of the object's class, and of each class that it derives from."""
    read = type.__getattribute__
    kinds = read(type(thing), "__mro__")
    return [(str(read(kind, "__module__")).partition(".")[0], read(kind, "__name__")) for kind in kinds]


def _is_of_transformers(tokenizer: object) -> bool:
    return ("transformers", "PreTrainedTokenizerBase") in _class_names(tokenizer)


def _backend(tokenizer: object) -> Any:
    """Return the tokenizer of the tokenizers library that this is or wraps. Its methods are native code."""
    inner = vars(tokenizer).get("_tokenizer") if _is_of_transformers(tokenizer) else tokenizer
    library: ModuleType | None = sys.modules.get("tokenizers")
    return inner if library is not None and type(inner) is vars(library).get("Tokenizer") else None


def _size(tokenizer: object) -> int | None:
    """Counting the added tokens with the others would make the library copy its whole vocabulary."""
    backend = _backend(tokenizer)
    if backend is None:
        return None
    return int(max(backend.get_vocab_size(False), max(backend.get_added_tokens_decoder(), default=-1) + 1))
