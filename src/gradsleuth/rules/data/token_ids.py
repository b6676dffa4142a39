"""A language model's token ids do not fit its vocabulary: they have wrapped round, or come from another tokenizer.

`uint16` holds the ids of GPT-2, but not those of a vocabulary with more than 65,536 tokens. NumPy silently stores a
greater id as that of another token, so the loss falls as usual, and the model fails on text that is tokenized afresh.
It is a warning if no id reaches 65,536 under such a vocabulary and the program holds or names `uint16`, and otherwise a
note. Ids that the tokenizer does not have, and tokens that the embedding has no row for, also draw a note.
`data/index-out-of-range` explains the error that such a token raises.

Bad:

    model = nn.Sequential(nn.Embedding(70_000, 2), nn.Linear(2, 70_000))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    stored = (torch.arange(72) % 9 * 8500).to(torch.uint16)
    for ids in stored.long().view(8, 1, 9):
        loss_fn(model(ids[:, :-1])[0], ids[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(70_000, 2), nn.Linear(2, 70_000))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    stored = (torch.arange(72) % 9 * 8500).to(torch.int32)
    for ids in stored.long().view(8, 1, 9):
        loss_fn(model(ids[:, :-1])[0], ids[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

from dataclasses import dataclass

from gradsleuth.analysis.code import token_lines
from gradsleuth.analysis.loop.sequences import Sequences
from gradsleuth.facts.data.tokens import UINT16_IDS
from gradsleuth.rules.base import Severity
from gradsleuth.rules.token_rule import TokenRule, TokenVerdict

MIN_EXCESS = 1.03  # A vocabulary of 65,536 may have a few special tokens added, and be rounded up.
MIN_EXPECTED = 3  # With ids spread evenly, this many must have been expected above the limit.
UNKNOWN_SHARE = 0.05  # Fewer ids than this beyond the tokenizer's may be markers that the program adds itself.


@dataclass
class _Counts:
    sequences: int = 0
    tokens: int = 0
    highest: int = 0
    unknown: int = 0


class TokenIds(TokenRule[_Counts]):
    name = "data/token-ids-do-not-fit"
    if_absent = "no language model has a tokenizer, or more than 65,536 tokens"
    counts = _Counts

    def judge(self, counts: _Counts, batch: Sequences) -> TokenVerdict | None:
        size, rows = batch.vocabulary.size, batch.vocabulary.rows
        is_large = min(size or rows, rows) > MIN_EXCESS * UINT16_IDS
        if size is None and not is_large:
            return None
        for sequence in batch.found:
            highest = max(sequence.ids)
            counts.sequences, counts.tokens = counts.sequences + 1, counts.tokens + len(sequence.ids)
            counts.highest = max(counts.highest, highest)
            counts.unknown += sum(each >= size for each in sequence.ids) if size and highest >= size else 0
        if not self.has_enough(counts.sequences):
            return None
        if is_large and counts.highest < UINT16_IDS and counts.tokens * (1 - UINT16_IDS / rows) >= MIN_EXPECTED:
            return _wrapped(counts, batch)
        if size is not None and counts.unknown >= UNKNOWN_SHARE * counts.tokens:
            message = f"the model is given ids that the tokenizer, with its {size:,} tokens, does not have"
            fix = "tokenize the data with the tokenizer that is saved with the model, or add the new tokens to it"
            detail = f"{counts.unknown:,} of the first {counts.tokens:,} ids are {size:,} or more"
        elif size is not None and size > rows:
            message = f"the tokenizer has {size:,} tokens, and the model's embedding has only {rows:,} rows"
            fix = "call model.resize_token_embeddings(len(tokenizer)) before the optimizer is built"
            detail = "the first batch that holds one of the other tokens will raise an error"
        else:
            return None
        lines = [(token_lines.loads_tokenizer, "the tokenizer is made here")]
        return TokenVerdict(Severity.NOTE, message, fix, lines, [detail], {"tokenizer": size, "rows": rows})


def _wrapped(counts: _Counts, batch: Sequences) -> TokenVerdict | None:
    """Ids that wrap fill the range below the limit. Made-up data may simply use only the first few ids."""
    holds, rows = batch.source.holds_uint16, batch.vocabulary.rows
    if not holds and counts.highest < UINT16_IDS // 2:
        return None
    site = token_lines.find(token_lines.stores_uint16, batch.source.batch)
    details = [f"none of the first {counts.tokens:,} ids is {UINT16_IDS:,} or more"]
    details += ["the program holds an array of uint16"] if holds else []
    return TokenVerdict(
        Severity.WARNING if holds or site else Severity.NOTE,
        f"the vocabulary has {rows:,} tokens, but the ids stay within uint16, in which greater ones wrap round",
        "store the ids as uint32, and tokenize the data again, since the stored ids cannot be repaired",
        [(site, "uint16 is chosen here")],
        details,
        {"rows": rows, "tokens": counts.tokens},
    )
