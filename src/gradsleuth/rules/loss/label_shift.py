"""A language model's targets are not the next token: they have been shifted twice, or not at all.

Hugging Face models shift `labels` themselves, whereas a loss written by hand must do the shift. With unshifted
targets, the model learns to copy its input, and the loss falls to near zero. Bidirectional models, models that
shift their own input, and extra heads that predict further ahead are not reported. The loss may be built in, written by
hand with `gather`, computed in chunks, or fused into a custom Function. Unshifted targets draw only a note where
copying may be the task: the tokens show no pattern to predict, or they pass through noise or a quantiser.

Bad:

    embed, lstm, head = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 9)
    optimizer = torch.optim.Adam([*embed.parameters(), *lstm.parameters(), *head.parameters()])
    for tokens in (torch.randint(9, (20, 4, 1)) + torch.arange(12)) % 9:
        optimizer.zero_grad()
        scores = head(lstm(embed(tokens))[0])
        loss_fn(scores.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

Good:

    embed, lstm, head = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 9)
    optimizer = torch.optim.Adam([*embed.parameters(), *lstm.parameters(), *head.parameters()])
    for tokens in (torch.randint(9, (20, 4, 1)) + torch.arange(12)) % 9:
        optimizer.zero_grad()
        scores = head(lstm(embed(tokens))[0])
        loss_fn(scores[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.graph import noise, paths
from gradsleuth.analysis.graph.alignment import Alignment, Alignments
from gradsleuth.analysis.graph.flow import LAYERS, Flow, union
from gradsleuth.facts.requests import Replay, Replayed
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, Rule, Severity, Site, on

TAPES = 2  # A wrong shift is reported once this many tapes have shown it.
MAX_TOKENS = 4096  # About this many tokens of a batch are searched for a pattern.
DEVIATIONS = 4.0  # Tokens have a pattern if they agree this many standard deviations more often than by chance.

_QUANTISERS = ("round", "sign", "argmin", "argmax", "multinomial")
_MIXES_POSITIONS = ("bmm", "convolution", "cumsum", "stack", "mkldnn_rnn", "_cudnn_rnn", "_scaled_dot_product")
_PROBLEM_AND_FIX = {
    0: (
        "not shifted: each is the token that the model has just been given",
        "compare scores[:, :-1] with labels[:, 1:], and slice any mask as the labels are sliced",
    ),
    2: (
        "shifted twice: each is the token after the next",
        "remove one shift, and keep the labels that are -100; a Hugging Face model shifts for itself, so give it"
        " labels[i] that is either input_ids[i] or -100",
    ),
}


class LabelShift(Rule):
    name = "loss/label-shift"
    examines = "batch of tokens"
    if_absent = "no model reads a sequence of tokens through an embedding and predicts a class at its positions"
    framework_settings = (FrameworkSetting.SHIFTED_LABELS,)
    needs_tapes = TAPES

    def start(self) -> None:
        self._tape_counts: BoundedDict[Site | None, int] = BoundedDict(int)
        self._pending: tuple[Replay, Alignment, Flow] | None = None
        self._next_token_heads: WeakKeyDictionary[Parameter, int | None] = WeakKeyDictionary()
        """For each embedding whose model has predicted the next token, the serial of the last layer's weight."""

    @on(Alignments)
    def on_alignments(self, fact: Alignments) -> None:
        flow, site = fact.flow, fact.flow.tape.site
        tokens = [each for each in fact.found if each.tokens]
        if not tokens and fact.skip_reason and any(operator.name == "embedding" for operator in flow.path):
            self.decline(fact.skip_reason, site)
        elif tokens and _is_suspect(flow, tokens):
            self._judge(tokens[0], flow)
        elif fact.compared:
            self.examined(site)
        for alignment in tokens:
            if alignment.offset == 1 and (table := alignment.entry_operator.inputs[0].parameter) is not None:
                self._next_token_heads[table] = _last_layer(flow)

    def _judge(self, alignment: Alignment, flow: Flow) -> None:
        self._tape_counts[alignment.site] += 1
        if self.has_reported(alignment.site):
            return
        self.decline("the targets look wrongly shifted, but too few steps were recorded to be sure", flow.tape.site)
        if self._tape_counts[alignment.site] < TAPES and alignment.offset == 2:
            return
        if alignment.offset == 2:
            table = alignment.entry_operator.inputs[0].parameter
            head = _last_layer(flow)
            new_head = table is not None and self._next_token_heads.get(table, head) != head
            self._report(alignment, flow, "this is right if the new head is meant to look further" if new_head else "")
        elif flow.tape.replayable and flow.tape.step > 1:
            # Unshifted targets are surely wrong only for a causal model, and a replay shows whether this is one.
            self._pending = (alignment.replay_request(), alignment, flow)
            self.send(self._pending[0])
        elif self._tape_counts[alignment.site] > TAPES:
            self.decline("the targets equal the inputs, and the forward pass could not be replayed", flow.tape.site)

    @on(Replayed)
    def on_replayed(self, answer: Replayed) -> None:
        if self._pending is None or answer.request is not self._pending[0]:
            return
        (_, alignment, flow), self._pending = self._pending, None
        changed = alignment.changed_predictions(answer)
        if changed is None:
            reason = answer.skip_reason or "its shapes depend on the data"
            self.decline(f"the targets equal the inputs, and the forward pass cannot be replayed: {reason}", "replay")
        else:
            self.examined("replay", count=0)
        self.examined(flow.tape.site)
        if {ahead for ahead, _ in changed or ()} == {0}:  # Otherwise the model is bidirectional, or shifts its input.
            copies = _has_bottleneck(flow, alignment) or not _has_pattern(alignment)
            self._report(
                alignment, flow, "this is right only if the model is meant to copy its input" if copies else ""
            )

    def _report(self, alignment: Alignment, flow: Flow, valid_as: str) -> None:
        """`valid_as` says how the program could be right, and makes the finding a note."""
        what, fix = _PROBLEM_AND_FIX[alignment.offset]
        behind = flow.behind(flow.producers(alignment.target))
        sliced_at = [flow.operators[index].site for index in sorted(behind) if flow.operators[index].name == "slice"]
        matched = f"of {len(alignment.counted)} targets, all that can be compared equal the input at that offset"
        self.report(
            Severity.NOTE if valid_as else Severity.WARNING,
            f"the language model's targets are {what}",
            at=alignment.site,
            fix=fix,
            related=[(site, "the targets are sliced here") for site in dict.fromkeys(sliced_at)]
            + [(call.site, "the model is called here") for call in paths.training_calls(flow)[:1]],
            parameters=flow.parameters(union(map(flow.live_of, flow.tape.roots))),
            details=[matched, *filter(None, [valid_as])],
            evidence={"offset": alignment.offset, "targets": len(alignment.counted)},
        )


def _is_suspect(flow: Flow, alignments: list[Alignment]) -> bool:
    """Return whether a model that reads its context predicts many of its tokens, and never the next one."""
    first = alignments[0]
    if any(each.offset == 1 or not each.sole for each in alignments):
        return False
    rows = {row for row, _ in first.counted.values()}
    if first.offset == 0 and len(first.counted) <= len(rows):
        return False  # One label for each sequence makes a classifier.
    return any(flow.operators[i].name.startswith(_MIXES_POSITIONS) for i in flow.ahead(first.entry_operator.index))


def _last_layer(flow: Flow) -> int | None:
    given = (value for o in reversed(flow.path) if o.name in LAYERS for value in reversed(o.inputs))
    return next((p.serial for value in given if (p := paths.base(flow, value).parameter) is not None), None)


def _has_bottleneck(flow: Flow, alignment: Alignment) -> bool:
    """Return whether the tokens pass through a quantiser or added noise, as in an autoencoder."""
    ahead = flow.ahead(alignment.entry_operator.index)
    quantised = any(flow.operators[index].name in _QUANTISERS for index in ahead)
    return quantised or not ahead.isdisjoint(noise.additions(flow))


def _has_pattern(alignment: Alignment) -> bool:
    """Return whether a token can be guessed from the one or two before it, from its position, or from its row."""
    tokens, steps = alignment.sequence.contents, alignment.sequence.shape[alignment.time_axis]
    count = len(tokens) // steps
    rows = [tokens[r * steps : (r + 1) * steps] if alignment.time_axis else tokens[r::count] for r in range(count)]
    places = [(r, row, at) for r, row in enumerate(rows) for at in range(2, steps)][:MAX_TOKENS]
    chance = _pairs(Counter(row[at] for _, row, at in places).values()) / max(_pairs([len(places)]), 1)
    agreements: defaultdict[int, Counter[tuple[object, float]]] = defaultdict(Counter)
    contexts: defaultdict[int, Counter[object]] = defaultdict(Counter)
    for number, row, at in places:
        for kind, context in enumerate((row[at - 1], row[at - 2 : at], at, number)):
            agreements[kind][context, row[at]] += 1
            contexts[kind][context] += 1
    expected = {kind: chance * _pairs(counts.values()) for kind, counts in contexts.items()}
    return any(_pairs(agreements[k].values()) > e + DEVIATIONS * math.sqrt(e + 1) for k, e in expected.items())


def _pairs(counts: Iterable[int]) -> int:
    return sum(count * (count - 1) // 2 for count in counts)
