"""Batches of tokens: which of them are text, which are padding, and which the loss trains the model to predict."""

from dataclasses import dataclass

from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.batches import Batch

UINT16_IDS = 1 << 16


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
    rows: int = 0
    """The number of rows of the model's embedding, or 0 if it has none."""
    encoder_decoder: bool = False


@dataclass(frozen=True, slots=True)
class TokenRow:
    """One row of a batch. Each field has an entry for each token, and one in `bytes` is 0 or 1."""

    ids: list[int]
    """The model's input, followed by any target that lies beyond it."""
    trained: bytes
    """Whether the loss trains the model to predict this token."""
    attended: bytes | None
    """The attention mask, if the model is given one."""
    starts: bytes | None
    """Whether the token's position is 0, if the model is given positions."""


@dataclass(slots=True)
class TokenBatch(Fact):
    """Published after the first few backward passes and a few later ones, for each model call that read tokens."""

    batch: Batch
    vocabulary: Vocabulary
    rows: list[TokenRow]
    """The rows of the batch, or the first rows of a large one."""
    length: int = 0
    """The number of tokens in each row that the model reads."""
    predicts: bool = False
    """Whether the targets are the model's own tokens, further on. If not, only the ids mean anything."""
    certain: bool = False
    """If this is False, the targets were taken from the model's arguments, and its loss may ignore some of them."""
    rewarded: bool = False
    """Whether the loss weighs each sequence by a reward, as DPO and policy gradients do. No further batch is read."""
    targets: int = 0
    """The number of targets in the whole batch."""
    weight: float | None = None
    """The factor on each target's loss, if it is the same for all and is not that of a mean over each sequence."""
    holds_uint16: bool = False
    """Whether the program holds an array of uint16. It is looked for only if the vocabulary is too large for one."""
