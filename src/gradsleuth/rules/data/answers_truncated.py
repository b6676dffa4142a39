"""Many answers are lost or cut short, because their sequences are truncated at a length limit.

Truncation takes tokens from the end, where the answer is. A sequence whose prompt fills the limit has no target at all.
One that is cut within its answer has lost its end token, and teaches the model not to stop. The limit is the greatest
length seen. Chunks of one long text are not reported. The finding is only a note if few answers are affected, or if the
whole text is trained on. `loss/empty-mask` reports the case in which no sequence has a target.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(19, (20, 8, 1)) + torch.arange(24)) % 19 + 1:
        prompts = torch.randint(4, 21, (8, 1))
        ids = (ids * (torch.arange(24) < prompts + 4))[:, :14]
        labels = ids.masked_fill((ids == 0) | (torch.arange(ids.shape[1]) < prompts), -100)
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(19, (20, 8, 1)) + torch.arange(24)) % 19 + 1:
        prompts = torch.randint(4, 21, (8, 1))
        ids = (ids * (torch.arange(24) < prompts + 4))[:, :24]
        labels = ids.masked_fill((ids == 0) | (torch.arange(ids.shape[1]) < prompts), -100)
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.code import token_lines
from gradsleuth.analysis.loop.sequences import Sequences, TokenSequence
from gradsleuth.rules.base import Severity
from gradsleuth.rules.token_rule import NEARLY_ALL, TokenRule, TokenVerdict

LOST_SHARE = 0.2  # A limit is usually chosen to cut the longest few percent, and not to drop a fifth of the answers.
CUT_SHARE = 0.5  # With this share cut short or lost, the model sees more answers without an end than with one.
NOTE_SHARE = 0.1
DEVIATIONS = 1.5  # A share is lowered by this many standard errors, since the first batches are a small sample.
MIN_AFFECTED = 4
MIN_ENDED = 2  # The last chunk of one long text is shorter than the others too, and has an end token.
MIN_PROMPT_LENGTHS = 3  # If the prompts have this many lengths and the sequences only one, they were cut to it.
CLOSING_TOKENS = 2  # A chat template may put a line break after the end token.


@dataclass
class _Counts:
    limit: int = 0
    longest: Counter[str] = field(default_factory=Counter)
    """The sequences whose length is `limit`, by what `_ending` says of them."""
    shorter: Counter[str] = field(default_factory=Counter)
    masked_prompts: int = 0
    prompt_lengths: set[int] = field(default_factory=set)


class AnswersTruncated(TokenRule[_Counts]):
    name = "data/answers-truncated"
    if_absent = "no model is trained to predict its own tokens"
    explains = ("loss/end-token-not-trained", "numerics/born-in-forward")
    counts = _Counts

    def judge(self, counts: _Counts, batch: Sequences) -> TokenVerdict | None:
        for sequence in batch.found:
            if sequence.length > counts.limit:
                counts.limit, counts.shorter, counts.longest = (
                    sequence.length,
                    counts.shorter + counts.longest,
                    Counter(),
                )
            (counts.longest if sequence.length == counts.limit else counts.shorter)[_ending(sequence, batch)] += 1
            counts.masked_prompts += sequence.has_masked_prompt
            if sequence.has_masked_prompt and len(counts.prompt_lengths) < MIN_PROMPT_LENGTHS:
                counts.prompt_lengths.add(sequence.first)
        longest, shorter = counts.longest, counts.shorter
        total = longest.total() + shorter.total()
        if not self.has_enough(total) or shorter["empty"] > (1 - NEARLY_ALL) * shorter.total():
            return None
        are_answers = counts.masked_prompts >= max(NEARLY_ALL * (total - longest["empty"] - shorter["empty"]), 1)
        # An answer without an end token has been cut only if the others have one, or if all stop at the same length.
        others_end = shorter["ended"] >= max(NEARLY_ALL * shorter.total(), MIN_ENDED)
        one_length = not shorter and len(counts.prompt_lengths) == MIN_PROMPT_LENGTHS and are_answers
        cut = longest["open"] if others_end or (one_length and batch.vocabulary.size is not None) else 0
        lost = longest["empty"] if are_answers and (shorter or longest["open"]) else 0
        if lost + cut < MIN_AFFECTED or _at_least(lost + cut, total) < (NOTE_SHARE if are_answers else CUT_SHARE):
            return None
        is_severe = _at_least(lost, total) >= LOST_SHARE or _at_least(lost + cut, total) >= CUT_SHARE
        what = "answers" if are_answers else "texts"
        details = [
            f"{count:,} of the first {total:,} sequences have that length and {how}"
            for count, how in ((lost, "no target at all"), (cut, "stop before their end token"))
            if count
        ]
        return TokenVerdict(
            Severity.WARNING if is_severe and are_answers else Severity.NOTE,
            f"many {what} are lost or cut short by the limit of {counts.limit:,} tokens",
            "raise the limit, or shorten the prompts and not the answers, or leave out the examples that do not fit",
            [
                (token_lines.limits_length, "the limit is set here"),
                (token_lines.tokenizes, "the text is tokenized here"),
            ],
            details,
            {"sequences": total, "limit": counts.limit, "without_targets": lost, "cut": cut},
        )


def _ending(sequence: TokenSequence, batch: Sequences) -> str:
    """Return "empty" without targets, "ended" after an end token, and "open" if targets reach the last token."""
    if sequence.last < 0:
        return "empty"
    closing = sequence.ids[: sequence.last + 1][-CLOSING_TOKENS:]
    if not (batch.vocabulary.ends | batch.vocabulary.special).isdisjoint(closing):
        return "ended"
    is_packed = not batch.vocabulary.ends.isdisjoint(sequence.targets())
    return "open" if sequence.last == len(sequence.ids) - 1 and not is_packed else "other"


def _at_least(count: int, total: int) -> float:
    share = count / total
    return share - DEVIATIONS * math.sqrt(share * (1 - share) / total)
