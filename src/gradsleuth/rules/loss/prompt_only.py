"""A language model is trained on the start of each sequence, and never on the rest: the prompt and not the answer.

A model that predicts the next token gets nothing from the tokens after its last target. If every sequence has such
tokens, the mask on the labels is the wrong way round. The loss still falls, since prompts are easy to predict. Training
on the answer alone or on the whole text is not reported, and neither is a fixed ending that a template leaves out.
The finding is only a note if the ignored tokens may be padding that is made up of random ids.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(20, (20, 8, 1)) + torch.arange(12)) % 20:
        labels = ids.clone()
        labels[:, 7:] = -100
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(20, (20, 8, 1)) + torch.arange(12)) % 20:
        labels = ids.clone()
        labels[:, :7] = -100
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.code import token_lines
from gradsleuth.analysis.loop.sequences import Sequences
from gradsleuth.rules.base import Severity
from gradsleuth.rules.token_rule import MIN_SEQUENCES, TokenRule, TokenVerdict

MIN_ANSWER = 2  # A single token after the last target is what an ordinary shift or a masked end token leaves.
MIN_SHARE = 0.75  # The other sequences may have been cut before their answer.
MAX_LENGTHS = 64  # At most this many different lengths are counted.
MAX_ENDINGS = 2  # Two different endings show that they are not a template's.


@dataclass
class _Counts:
    sequences: int = 0
    unanswered: int = 0
    left_out: int = 0
    """The number of tokens after the last target."""
    endings: set[tuple[int, ...]] = field(default_factory=set)
    lengths: Counter[int] = field(default_factory=Counter)
    stops: set[int] = field(default_factory=set)
    """The first two different indices of a last target."""


class PromptOnly(TokenRule[_Counts]):
    name = "loss/prompt-only"
    if_absent = "no model is trained to predict its own tokens"
    explains = ("loss/end-token-not-trained", "data/answers-truncated")
    counts = _Counts

    def judge(self, counts: _Counts, batch: Sequences) -> TokenVerdict | None:
        for sequence in batch.found:
            rest = sequence.ids[sequence.last + 1 :]
            if sequence.first < 0:
                continue
            counts.sequences += 1
            if sequence.length in counts.lengths or len(counts.lengths) < MAX_LENGTHS:
                counts.lengths[sequence.length] += 1
            if len(counts.stops) < 2:
                counts.stops.add(sequence.last)
            if not sequence.has_masked_prompt and len(rest) >= MIN_ANSWER and len(set(rest)) > 1:
                counts.unanswered += 1
                counts.left_out += len(rest)
                if len(counts.endings) < MAX_ENDINGS:
                    counts.endings.add(tuple(rest))
        if not counts.sequences or not self.has_enough(counts.sequences):
            return None
        if counts.unanswered < max(MIN_SHARE * counts.sequences, MIN_SEQUENCES) or len(counts.endings) < MAX_ENDINGS:
            return None
        are_full = max(counts.lengths.values()) > counts.sequences / 2 and len(counts.stops) > 1
        may_be_padding = are_full and not batch.has_attention_mask and batch.vocabulary.size is None
        return TokenVerdict(
            Severity.NOTE if may_be_padding else Severity.WARNING,
            "only the start of each sequence is trained on, so the model learns the prompts and never the answers",
            "turn the mask round, so that the prompt is ignored and the answer and its end token are the targets;"
            " leave the padding masked",
            [
                (token_lines.masks_prompt, "the labels are masked here"),
                (token_lines.makes_labels, "the labels are made here"),
            ],
            [
                f"in {counts.unanswered:,} of the first {counts.sequences:,} sequences, the targets begin at the start"
                f" and stop {counts.left_out / counts.unanswered:.0f} tokens before the end, on average"
            ],
            {"sequences": counts.sequences, "unanswered": counts.unanswered, "tokens_left_out": counts.left_out},
        )
