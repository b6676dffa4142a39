"""Every sequence begins with two start tokens.

A chat template or the program adds one, and the tokenizer then adds another. The model was not pretrained on that, and
will not be given it when it is used. The start token is taken from the tokenizer or the model's config.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    import types
    model.config = types.SimpleNamespace(bos_token_id=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for text in (torch.randint(18, (20, 8, 1)) + torch.arange(12)) % 18 + 2:
        ids = labels = nn.functional.pad(text, (2, 0), value=1)
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    import types
    model.config = types.SimpleNamespace(bos_token_id=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for text in (torch.randint(18, (20, 8, 1)) + torch.arange(12)) % 18 + 2:
        ids = labels = nn.functional.pad(text, (1, 0), value=1)
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

from dataclasses import dataclass

from gradsleuth.analysis.code import token_lines
from gradsleuth.analysis.loop.sequences import Sequences
from gradsleuth.rules.base import Severity
from gradsleuth.rules.token_rule import NEARLY_ALL, TokenRule, TokenVerdict


@dataclass
class _Counts:
    sequences: int = 0
    doubled: int = 0


class DoubledStartToken(TokenRule[_Counts]):
    name = "data/doubled-start-token"
    if_absent = "no model reads tokens with a start token that its tokenizer or its config names"
    needs_targets = False
    counts = _Counts

    def judge(self, counts: _Counts, batch: Sequences) -> TokenVerdict | None:
        start = batch.vocabulary.start
        if start is None:
            return None
        counts.sequences += len(batch.found)
        # A longer run is padding on the left, or the empty context of a model that reads a fixed number of tokens.
        counts.doubled += sum(each.ids[:2] == [start] * 2 and each.ids[2:3] != [start] for each in batch.found)
        if not self.has_enough(counts.sequences) or counts.doubled < NEARLY_ALL * counts.sequences:
            return None
        return TokenVerdict(
            Severity.WARNING,
            f"the sequences begin with two start tokens (id {start})",
            "add it once: where the text already has it, as after a chat template, pass add_special_tokens=False",
            [
                (token_lines.adds_start, "a start token is added here"),
                (token_lines.tokenizes, "the text is tokenized here"),
            ],
            [f"{counts.doubled:,} of the first {counts.sequences:,} sequences begin that way"],
            {"sequences": counts.sequences, "doubled": counts.doubled},
        )
