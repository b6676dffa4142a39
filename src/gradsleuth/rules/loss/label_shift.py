"""A language model's targets are not the next token: they have been shifted twice, or not at all.

Hugging Face models shift `labels` themselves, and a loss written by hand must do it. Unshifted, the model learns
to copy its input, with a loss near zero. Models that read both ways or shift their own input, and extra heads that
look further ahead, are left alone.

Bad:

    embed, lstm, head = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 9)
    optimizer = torch.optim.Adam([*embed.parameters(), *lstm.parameters(), *head.parameters()])
    for tokens in torch.randint(9, (20, 4, 12)):
        optimizer.zero_grad()
        scores = head(lstm(embed(tokens))[0])
        loss_fn(scores.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

Good:

    embed, lstm, head = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 9)
    optimizer = torch.optim.Adam([*embed.parameters(), *lstm.parameters(), *head.parameters()])
    for tokens in torch.randint(9, (20, 4, 12)):
        optimizer.zero_grad()
        scores = head(lstm(embed(tokens))[0])
        loss_fn(scores[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
"""

from __future__ import annotations

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.alignment import Alignment, Alignments
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.requests import Replay, Replayed
from gradsleuth.facts.subjects import Site
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

TAPES = 2

_CONTEXT = ("bmm", "convolution", "cumsum", "stack", "mkldnn_rnn", "_cudnn_rnn", "_scaled_dot_product")
_WORDS = {
    0: (
        "not shifted: each is the token that the model has just been given",
        "compare scores[:, :-1] with tokens[:, 1:]",
    ),
    2: ("shifted twice: each is the token after the next", "shift once; a Hugging Face model takes labels=input_ids"),
}


class LabelShift(Rule):
    name = "loss/label-shift"
    framework_settings = (FrameworkSetting.SHIFTED_LABELS,)
    needs_tapes = TAPES

    def start(self) -> None:
        self._seen: BoundedDict[Site | None, int] = BoundedDict(int)
        self._asked: tuple[Replay, Alignment, Alignments] | None = None
        self._skip_reason, self._predicts_next = "", False

    @on(Alignments)
    def aligned(self, fact: Alignments) -> None:
        tokens = [each for each in fact.found if each.tokens]
        self._predicts_next |= any(each.offset == 1 for each in tokens)
        context = any(o.name.startswith(_CONTEXT) and fact.flow.live.get(o.index) for o in fact.flow.path)
        if not tokens or self._predicts_next or not context or len(paths.losses(fact.flow)) > len(tokens):
            return
        alignment = tokens[0]
        self._seen[alignment.loss.site] += 1
        if self._seen[alignment.loss.site] < TAPES or self.has_reported(alignment.loss.site):
            return
        if alignment.offset == 2:
            self._report(alignment, fact)
        else:
            self._asked = (alignment.probe(), alignment, fact)  # Only a causal model is surely meant to predict.
            self.send(self._asked[0])

    @on(Replayed)
    def replayed(self, answer: Replayed) -> None:
        if self._asked is not None and answer.request is self._asked[0]:
            (_, alignment, fact), self._asked, self._skip_reason = self._asked, None, answer.skip_reason
            if {ahead for ahead, _ in alignment.moved(answer) or ()} == {0}:  # A model may shift its own input.
                self._report(alignment, fact)

    def why_not_checked(self) -> str | None:
        return (
            f"the forward pass cannot be replayed: {self._skip_reason}"
            if self._skip_reason
            else super().why_not_checked()
        )

    def _report(self, alignment: Alignment, fact: Alignments) -> None:
        flow, (what, fix) = fact.flow, _WORDS[alignment.offset]
        behind = flow.behind(flow.producers(alignment.loss.target)) if alignment.loss.target else set()
        cuts = [flow.operators[index].site for index in sorted(behind) if flow.operators[index].name == "slice"]
        self.report(
            Severity.WARNING,
            f"the language model's targets are {what}",
            at=alignment.loss.site,
            fix=fix,
            related=[(site, "they are sliced here") for site in dict.fromkeys(cuts)]
            + [(call.site, "the model is called here") for call in paths.training_calls(flow)[:1]],
            details=[f"every target that can be compared, of {len(alignment.counted)}, is the input at that offset"],
            evidence={"offset": alignment.offset, "targets": len(alignment.counted)},
        )
