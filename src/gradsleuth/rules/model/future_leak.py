"""A model that predicts the next element of its input can see that element.

The causal mask is missing or the wrong way round, a convolution is centred, or a layer is bidirectional. The loss
falls to nothing, and generation is noise. gradsleuth replays the step with a later element changed, and sees whether
earlier predictions move. A summary of the sequence that goes to a decoder, as in an autoencoder, is a note.

Bad:

    model = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 9))
    optimizer = torch.optim.Adam(model.parameters())
    for tokens in torch.randint(9, (20, 4, 12)):
        optimizer.zero_grad()
        hidden = model[1](model[0](tokens[:, :-1]))
        loss_fn(model[2](hidden).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

Good:

    model = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 9))
    optimizer = torch.optim.Adam(model.parameters())
    for tokens in torch.randint(9, (20, 4, 12)):
        optimizer.zero_grad()
        hidden = model[1](model[0](tokens[:, :-1]), nn.Transformer.generate_square_subsequent_mask(11))
        loss_fn(model[2](hidden).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
"""

from __future__ import annotations

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.alignment import Alignment, Alignments
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.requests import ChangedElements, Replay, Replayed
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

PROBED_TAPE = 2  # After one update, so that a layer which starts at zero passes something on.
SPREAD = 1.4  # Times the share of one position. A kernel of three gives twice that.

_RECURRENT = ("LSTM", "GRU", "RNN")
_DECODERS = ("bmm", "convolution", "_scaled_dot_product", "exp", "round")


class FutureLeak(Rule):
    name = "model/future-leak"
    needs_tapes = PROBED_TAPE

    def start(self) -> None:
        self._tapes: BoundedDict[Site | None, int] = BoundedDict(int)
        self._asked: tuple[Replay, Alignment, Flow] | None = None
        self._skip_reason = ""

    @on(Alignments)
    def aligned(self, fact: Alignments) -> None:
        ahead = [each for each in fact.found if each.offset == 1]
        if not ahead or not fact.flow.tape.replayable:
            return
        self._tapes[ahead[0].loss.site] += 1
        if self._tapes[ahead[0].loss.site] == PROBED_TAPE:
            self._ask(ahead[0], fact.flow, trace=False)

    @on(Replayed)
    def replayed(self, answer: Replayed) -> None:
        if self._asked is None or answer.request is not self._asked[0]:
            return
        (_, alignment, flow), self._asked = self._asked, None
        moved = alignment.moved(answer)
        leaks = [change for ahead, change in moved or () if ahead > 0]
        self._skip_reason = answer.skip_reason or ("its shapes depend on the data" if moved is None else "")
        if leaks and not answer.request.trace:
            self._ask(alignment, flow, trace=True)
        elif leaks:
            self._report(alignment, flow, leaks, answer.effects[0].trace)

    def why_not_checked(self) -> str | None:
        return (
            f"the forward pass cannot be replayed: {self._skip_reason}"
            if self._skip_reason
            else super().why_not_checked()
        )

    def _ask(self, alignment: Alignment, flow: Flow, *, trace: bool) -> None:
        self._asked = (alignment.probe(trace=trace), alignment, flow)
        self.send(self._asked[0])

    def _report(self, alignment: Alignment, flow: Flow, leaks: list[float], trace: dict[int, ChangedElements]) -> None:
        summary = _summary(flow, trace)
        direct = _direct_leak(flow, alignment, trace) or (summary if _is_undecoded(flow, trace, summary) else None)
        culprit = direct or summary or alignment.enters
        layer = culprit.within
        while layer and layer.parent and layer.parent.builtin and "Transformer" in layer.parent.kind:
            layer = layer.parent
        built_at = wording.built_at(layer) if layer is not None and layer.builtin else None
        masks = [o.site for o in flow.path if o.index < culprit.index and o.name.startswith(("tri", "masked_fill"))]
        where = f" in {layer.name}" if layer is not None else ""
        self.report(
            Severity.NOTE if direct is None else Severity.WARNING,
            f"predictions depend on later {'tokens' if alignment.tokens else 'values'}, "
            f"through {wording.operator(culprit.name)}{where}",
            at=culprit.site,
            fix="give attention a causal mask, pad convolutions on the left only, and run recurrent layers one way",
            related=[
                *((site, "a mask is made or applied here") for site in list(dict.fromkeys(masks))[-2:]),
                (built_at, "the layer is built here"),
                (alignment.loss.site, "the targets are the input, one position on"),
            ],
            details=[
                f"with the last input of each sequence changed, {len(leaks)} earlier predictions "
                f"moved, by up to {wording.figure(max(leaks))}"
            ],
            evidence={"operator": wording.operator(culprit.name), "moved": len(leaks), "largest": max(leaks)},
        )


def _direct_leak(flow: Flow, alignment: Alignment, trace: dict[int, ChangedElements]) -> Operator | None:
    """The operator that spreads the change to other positions, on a way to the loss that keeps the positions apart.

    A way through a summary of the sequence, or through a routing decision, does not count.
    """
    steps, rows = alignment.sequence.shape[alignment.time_axis], alignment.sequence.shape[1 - alignment.time_axis]

    def is_timed(shape: tuple[int, ...]) -> bool:
        lengths = range(min(alignment.length, steps - 1), steps + 2)
        return any(size in lengths for size in shape) or (shape[:1] > (0,) and shape[0] / rows in lengths)

    sources: dict[int, Operator] = {}
    summarised: set[int] = set()
    for index, footprint in trace.items():
        operator = flow.operators[index]
        recurrent = operator.within is not None and operator.within.kind in _RECURRENT
        padded = "pad" in operator.name or operator.name in ("convolution", "slice", "cat")
        edges = [(parent, value) for value in operator.inputs for parent in flow.producers(value) if parent in trace]
        apart = [p for p, v in edges if paths.is_float(v) and (recurrent or padded or is_timed(v.shape))]
        source = next((sources[parent] for parent in apart if parent in sources), None)
        if source is not None:
            sources[index] = source
        elif operator is not alignment.enters and any(p in summarised or p not in apart for p, _ in edges):
            summarised.add(index)
        # Attention's scores change in a row and a column.
        elif is_timed(footprint.shape) and footprint.share * steps > SPREAD * max(footprint.shape.count(steps), 1):
            sources[index] = operator
    return next((sources[index] for index in flow.producers(alignment.predictions) if index in sources), None)


def _summary(flow: Flow, trace: dict[int, ChangedElements]) -> Operator | None:
    """The first pooling over the positions."""
    pools = (flow.operators[index] for index, footprint in trace.items() if footprint.share > 0.5)
    return next((each for each in pools if each.name in ("mean", "sum", "amax", "max") or "pool" in each.name), None)


def _is_undecoded(flow: Flow, trace: dict[int, ChangedElements], summary: Operator | None) -> bool:
    """An autoencoder gives its summary to a decoder, and a quantiser's scale carries no gradient."""
    if summary is None or not flow.live.get(summary.index) or len(summary.outputs[0].shape) < 2:
        return False
    later = [flow.operators[index] for index in trace if index > summary.index]
    recurrent = any(each.within is not None and each.within.kind.startswith(_RECURRENT) for each in later)
    return not recurrent and not any(each.name.startswith(_DECODERS) for each in later)
