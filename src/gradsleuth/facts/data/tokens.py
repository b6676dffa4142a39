"""Batches of tokens: which of them are text, which are padding, and which the loss trains the model to predict."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """What the tokenizer says about ids or, where it says nothing, the model's config."""

    size: int | None = None
    """The number of tokens that the tokenizer has. It is None if no tokenizer was found."""
    start: int | None = None
    ends: frozenset[int] = frozenset()
    """The ids at which generation stops."""
    padding: int | None = None
    special: frozenset[int] = frozenset()
    """The tokenizer's special and added tokens."""
