"""A language model is trained to predict its padding.

Padding is trivial to predict, so the loss looks far better than it is, and the text gets only a part of the gradient.
An attention mask does not take padding out of the loss: only the labels do.

Padding is what the attention mask hides or, without a mask, a run of the padding token at the end of a row. The first
position after a text is not counted, since it may serve as the end token. The finding is only a note if nothing but
the model's config says which token pads. `gradsleuth check` also tests other models, in `loss/counts-padding`.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    import types
    model.config = types.SimpleNamespace(pad_token_id=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(19, (20, 8, 1)) + torch.arange(12)) % 19 + 1:
        ids = ids * (torch.arange(12) < torch.randint(4, 13, (8, 1)))
        labels = ids.clone()
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    import types
    model.config = types.SimpleNamespace(pad_token_id=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for ids in (torch.randint(19, (20, 8, 1)) + torch.arange(12)) % 19 + 1:
        ids = ids * (torch.arange(12) < torch.randint(4, 13, (8, 1)))
        labels = ids.masked_fill(ids == 0, -100)
        loss_fn(model(ids)[:, :-1].mT, labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

from dataclasses import dataclass

from gradsleuth.analysis.code import frameworks, token_lines
from gradsleuth.analysis.loop.sequences import Sequences
from gradsleuth.rules.base import Severity
from gradsleuth.rules.token_rule import TokenRule, TokenVerdict

MIN_SHARE = 0.05  # With less padding than this among the targets, the loss is off by no more than it varies anyway.
MIN_TRAINED = 0.5  # A program that masks its padding has none of it as targets, and one that forgets has nearly all.


@dataclass
class _Counts:
    sequences: int = 0
    targets: int = 0
    padding: int = 0
    """The positions of padding, without the first after each sequence."""
    padding_targets: int = 0


class PaddingAsTargets(TokenRule[_Counts]):
    name = "loss/padding-as-targets"
    if_absent = "no language model is given padding that an attention mask, its tokenizer or its config shows"
    counts = _Counts

    def judge(self, counts: _Counts, batch: Sequences) -> TokenVerdict | None:
        if batch.source.certain:
            counts.sequences += len(batch.found)
            counts.targets += sum(row.trained.count(1) for row in batch.source.rows)
            counts.padding += max(batch.padding - len(batch.source.rows), batch.padding_targets)
            counts.padding_targets += batch.padding_targets
        elif batch.padding_targets:
            self.decline("the labels hold padding, and the loss does not show whether it ignores that", "sequences")
        if not counts.padding or not self.has_enough(counts.sequences):
            return None
        if counts.padding_targets < max(MIN_SHARE * counts.targets, MIN_TRAINED * counts.padding):
            return None
        is_known = batch.has_attention_mask or batch.vocabulary.size is not None
        loss, site = (self.run.tokens.loss_site, "the loss is computed here"), batch.source.batch.site
        labels = (token_lines.makes_labels, "the labels are made here")
        in_library = frameworks.starts_framework(site) or frameworks.unpacks_arguments(site)
        share = counts.padding_targets / counts.targets
        return TokenVerdict(
            Severity.WARNING if is_known else Severity.NOTE,
            "the language model is trained to predict its padding",
            "set the labels to -100 at the padding, by position and not by id, so that an end token keeps its label",
            [labels, (token_lines.collator, "the batches are made here"), loss] if in_library else [loss, labels],
            [f"at least {share:.0%} of the {counts.targets:,} targets in {counts.sequences:,} sequences are padding"],
            {"targets": counts.targets, "padding_targets": counts.padding_targets},
        )
