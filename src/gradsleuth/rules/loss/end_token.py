"""A language model is never trained to predict the end token, so it will not learn to stop.

The usual cause is an end token that also pads: masking the labels by that id masks the real end of each text too.
`DataCollatorForLanguageModeling` does this after `tokenizer.pad_token = tokenizer.eos_token`. The other cause is that
nothing appends the end token, which most tokenizers do not do by themselves.

The end token is taken from the tokenizer or the model's config. Without either, it is the token with which every row
ends under the attention mask. Chunks of text with no end token, and answers of one token, are not reported. The finding
is only a note if whole texts have no end token, if all answers have one length, or if the targets end with some other
token that may be the signal to stop.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    import types
    model.config = types.SimpleNamespace(eos_token_id=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(10, (20, 8, 1)) + torch.arange(12)) % 10:
        labels = ids.masked_fill(ids == 0, -100)
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    import types
    model.config = types.SimpleNamespace(eos_token_id=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(10, (20, 8, 1)) + torch.arange(12)) % 10:
        labels = ids.clone()
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.code import token_lines
from gradsleuth.analysis.loop.sequences import Sequences, TokenSequence
from gradsleuth.rules.base import Severity
from gradsleuth.rules.token_rule import MIN_SEQUENCES, NEARLY_ALL, TokenRule, TokenVerdict

MASKED_SHARE = 0.25  # The end token is in the data if this share of sequences has it. The others may be cut short.
MAX_KEYS = 64  # At most this many different lengths, and last targets, are counted.
CLOSING_TOKENS = 2  # A chat template closes a turn with its own token, and perhaps a line break.


@dataclass
class _Counts:
    ends: frozenset[int] = frozenset()
    is_trained: bool = False
    sequences: int = 0
    masked: int = 0
    answers: int = 0
    """The number of sequences with a prompt that is not trained on."""
    closed: int = 0
    """The number of sequences whose targets end with another special token."""
    lengths: Counter[int] = field(default_factory=Counter)
    target_counts: Counter[int] = field(default_factory=Counter)
    last_targets: Counter[int] = field(default_factory=Counter)


class EndTokenNotTrained(TokenRule[_Counts]):
    name = "loss/end-token-not-trained"
    if_absent = "no language model has an end token that its tokenizer, its config or its attention mask shows"
    counts = _Counts

    def judge(self, counts: _Counts, batch: Sequences) -> TokenVerdict | None:
        vocabulary = batch.vocabulary
        if not counts.ends:
            shown = batch.found[0].ids[-1:] if batch.found and batch.has_attention_mask else ()
            counts.ends = vocabulary.ends or frozenset(shown)
        for sequence in batch.found if counts.ends and not counts.is_trained else ():
            _count(counts, sequence, batch)
        if counts.is_trained and vocabulary.ends:
            self.examined("sequences")
        if counts.is_trained or not counts.sequences or not self.has_enough(counts.sequences):
            return None
        most = NEARLY_ALL * counts.sequences
        same_ending = max(counts.last_targets.values()) >= most
        if counts.masked >= max(MASKED_SHARE * counts.sequences if vocabulary.ends else most, MIN_SEQUENCES):
            has_other_end = same_ending if vocabulary.size is None else counts.closed >= most
            return None if has_other_end and not vocabulary.ends else _masked(counts, batch, has_other_end)
        are_chunks = max(counts.lengths.values()) > counts.sequences / 2
        if vocabulary.size is None or not vocabulary.ends or are_chunks or counts.masked >= MIN_SEQUENCES:
            return None
        may_stop = same_ending or counts.closed >= most or len(counts.target_counts) == 1
        return _missing(counts, counts.answers >= most, may_stop)


def _count(counts: _Counts, sequence: TokenSequence, batch: Sequences) -> None:
    targets, vocabulary = sequence.targets(), batch.vocabulary
    counts.is_trained |= not counts.ends.isdisjoint(targets)
    if len(targets) < 2:
        return
    counts.sequences += 1
    # Where the end token is only inferred, it must come straight after the targets, and be the last of the row.
    later = sequence.ids[sequence.first :] if vocabulary.ends else sequence.ids[sequence.last + 1 :]
    counts.masked += not counts.ends.isdisjoint(later) and (bool(vocabulary.ends) or len(later) == 1)
    counts.answers += sequence.has_masked_prompt or vocabulary.encoder_decoder
    counts.closed += not vocabulary.special.isdisjoint(targets[-CLOSING_TOKENS:])
    keys = ((counts.lengths, sequence.length), (counts.target_counts, len(targets)), (counts.last_targets, targets[-1]))
    for counter, key in keys:
        if key in counter or len(counter) < MAX_KEYS:
            counter[key] += 1


def _named(counts: _Counts) -> str:
    return f"the end token (id {' or '.join(map(str, sorted(counts.ends)))})"


def _masked(counts: _Counts, batch: Sequences, has_other_end: bool) -> TokenVerdict:
    details = [f"it is in {counts.masked:,} of the first {counts.sequences:,} sequences, and is a target in none"]
    by_id = token_lines.find(token_lines.masks_by_id, batch.source.batch)
    lines = [(by_id, "labels are masked by their id here"), (token_lines.masks_prompt, "labels are masked here")]
    fix = "keep the end token's label: mask the padding by position (where attention_mask is 0) and not by its id"
    fix += ", and leave any mask on the prompt as it is"
    if batch.vocabulary.padding in counts.ends:
        details.append("the padding token has the same id, so whatever masks padding by its id masks the end token too")
        lines[1:1] = [
            (token_lines.pads_with_end, "the end token is made the padding token here"),
            (token_lines.collator, "the batches are made here"),
        ]
        if by_id is None and batch.vocabulary.size is not None:
            fix = 'give padding a token of its own: tokenizer.add_special_tokens({"pad_token": "<pad>"}), and'
            fix += " model.resize_token_embeddings(len(tokenizer)) once the model is loaded"
    if has_other_end:
        details.append("this is harmless if generation stops at the other token with which the targets end")
    return TokenVerdict(
        Severity.NOTE if has_other_end else Severity.WARNING,
        f"{_named(counts)} is masked out of the labels, so the model never learns to stop",
        fix,
        lines,
        details,
        {"sequences": counts.sequences, "masked": counts.masked},
    )


def _missing(counts: _Counts, are_answers: bool, may_stop: bool) -> TokenVerdict:
    details = [f"it is a target in none of the first {counts.sequences:,} sequences, which differ in length"]
    if may_stop or not are_answers:
        details.append("this is harmless if the model need not stop, or if generation stops at some other token")
    return TokenVerdict(
        Severity.WARNING if are_answers and not may_stop else Severity.NOTE,
        f"the targets do not end with {_named(counts)}, so "
        + ("generation needs another signal to stop" if may_stop else "the model never learns to stop"),
        "append tokenizer.eos_token_id to the ids and the labels of each example, and do not mask it as padding",
        [(token_lines.tokenizes, "the text is tokenized here"), (token_lines.makes_labels, "the labels are made here")],
        details,
        {"sequences": counts.sequences, "masked": counts.masked},
    )
