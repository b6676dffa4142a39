"""A language model's targets are not the next token: they have been shifted twice, or not at all.

Hugging Face models shift `labels` themselves, whereas a loss written by hand must do the shift. With unshifted
targets, the model learns to copy its input, and the loss falls to near zero. Bidirectional models, models that
shift their own input, and extra heads that predict further ahead are not reported.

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

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.alignment import Alignment, Alignments
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.requests import Replay, Replayed
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Rule, Severity, Site, on

TAPES = 2  # A wrong shift is reported once this many tapes have shown it.

_MIXES_POSITIONS = ("bmm", "convolution", "cumsum", "stack", "mkldnn_rnn", "_cudnn_rnn", "_scaled_dot_product")
_PROBLEM_AND_FIX = {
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
        self._tape_counts: BoundedDict[Site | None, int] = BoundedDict(int)
        self._pending: tuple[Replay, Alignment, Flow] | None = None
        self._skip_reason, self._predicts_next = "", False

    @on(Alignments)
    def on_alignments(self, fact: Alignments) -> None:
        tokens = [each for each in fact.found if each.tokens]
        self._predicts_next |= any(each.offset == 1 for each in tokens)
        reads_context = any(o.name.startswith(_MIXES_POSITIONS) and fact.flow.live.get(o.index) for o in fact.flow.path)
        if not tokens or self._predicts_next or not reads_context or len(paths.losses(fact.flow)) > len(tokens):
            return
        alignment = tokens[0]
        self._tape_counts[alignment.loss.site] += 1
        if self._tape_counts[alignment.loss.site] < TAPES or self.has_reported(alignment.loss.site):
            return
        if alignment.offset == 2:
            self._report(alignment, fact.flow)
        else:
            # Unshifted targets are surely wrong only for a causal model, and a replay shows whether this is one.
            self._pending = (alignment.replay_request(), alignment, fact.flow)
            self.send(self._pending[0])

    @on(Replayed)
    def on_replayed(self, answer: Replayed) -> None:
        if self._pending is not None and answer.request is self._pending[0]:
            _, alignment, flow = self._pending
            self._pending, self._skip_reason = None, answer.skip_reason
            distances = {ahead for ahead, _ in alignment.changed_predictions(answer) or ()}
            if distances == {0}:  # Otherwise the model is bidirectional, or shifts its own input.
                self._report(alignment, flow)

    def why_not_checked(self) -> str | None:
        if self._skip_reason:
            return f"the forward pass cannot be replayed: {self._skip_reason}"
        return super().why_not_checked()

    def _report(self, alignment: Alignment, flow: Flow) -> None:
        what, fix = _PROBLEM_AND_FIX[alignment.offset]
        behind = flow.behind(flow.producers(alignment.loss.target)) if alignment.loss.target else set()
        sliced_at = [flow.operators[index].site for index in sorted(behind) if flow.operators[index].name == "slice"]
        self.report(
            Severity.WARNING,
            f"the language model's targets are {what}",
            at=alignment.loss.site,
            fix=fix,
            related=[(site, "the targets are sliced here") for site in dict.fromkeys(sliced_at)]
            + [(call.site, "the model is called here") for call in paths.training_calls(flow)[:1]],
            details=[f"of {len(alignment.counted)} targets, all that can be compared equal the input at that offset"],
            evidence={"offset": alignment.offset, "targets": len(alignment.counted)},
        )
