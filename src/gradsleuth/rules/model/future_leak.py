"""A model that predicts the next element of its input can see that element.

The causal mask is missing or reversed, a convolution is centred, or a layer is bidirectional. The loss falls to almost
zero, and the model generates noise. gradsleuth replays the forward pass with a later element changed, and checks
whether earlier predictions change. The finding is only a note if the leak goes through a summary of the sequence that
feeds a decoder, as in an autoencoder, or through a sampled latent variable, as in variational inference.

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

from gradsleuth.analysis.graph import noise, paths
from gradsleuth.analysis.graph.alignment import Alignment, Alignments
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.graph.probing import PROBED_TAPE, ProbeSchedule
from gradsleuth.facts.requests import ChangedElements, Replay, Replayed
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule, Severity, on

# A change has spread if it covers more than this many positions. A convolution with a kernel of three gives two.
SPREAD = 1.4

_RECURRENT = ("LSTM", "GRU", "RNN")
_DECODERS = ("bmm", "convolution", "_scaled_dot_product", "exp", "round")


class FutureLeak(Rule):
    name = "model/future-leak"
    examines = "replayed forward pass"
    if_absent = "no model predicts the next element of its own input"
    needs_tapes = PROBED_TAPE

    def start(self) -> None:
        self._schedule = ProbeSchedule()
        self._pending: tuple[Replay, Alignment, Flow] | None = None

    @on(Alignments)
    def on_alignments(self, fact: Alignments) -> None:
        ahead, tape = [each for each in fact.found if each.offset == 1], fact.flow.tape
        if self._schedule.is_due(fact.flow) and ahead and tape.replayable:
            self._schedule.note_probed(fact.flow)
            self._request_replay(ahead[0], fact.flow, trace=False)
        elif ahead:
            self.decline("the forward pass of a model that predicts its own input was not replayed", tape.site)
        elif fact.skip_reason:
            self.decline(fact.skip_reason, tape.site)
        elif fact.found or fact.compared:
            self.examined(tape.site, count=0)

    @on(Replayed)
    def on_replayed(self, answer: Replayed) -> None:
        if self._pending is None or answer.request is not self._pending[0]:
            return
        (_, alignment, flow), self._pending = self._pending, None
        moved = alignment.changed_predictions(answer)
        if moved is None:
            self.decline(
                f"the forward pass cannot be replayed: {answer.skip_reason or 'its shapes depend on the data'}"
            )
        self.examined(flow.tape.site, count=moved is not None)
        leaks = [change for ahead, change in moved or () if ahead > 0]
        if leaks and not answer.request.trace:
            self._request_replay(alignment, flow, trace=True)
        elif leaks:
            self._report(alignment, flow, leaks, answer.effects[0].trace)

    def _request_replay(self, alignment: Alignment, flow: Flow, *, trace: bool) -> None:
        self._pending = (alignment.replay_request(trace=trace), alignment, flow)
        self.send(self._pending[0])

    def _report(self, alignment: Alignment, flow: Flow, leaks: list[float], trace: dict[int, ChangedElements]) -> None:
        summary = _summary(flow, trace)
        direct = _direct_leak(flow, alignment, trace, noise.additions(flow))
        latent = None if direct else _direct_leak(flow, alignment, trace, set())
        direct = direct or (summary if _is_undecoded(flow, trace, summary) and not latent else None)
        culprit = direct or latent or summary or alignment.entry_operator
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
                (alignment.site, "the targets are the input, shifted by one position"),
            ],
            parameters=flow.parameters(flow.live_of(alignment.predictions)),
            details=[
                f"with the last input of each sequence changed, {len(leaks)} earlier predictions "
                f"moved, by up to {wording.figure(max(leaks))}",
                *(["they pass through sampled noise, which is right for an inference network"] if latent else []),
            ],
            evidence={"operator": wording.operator(culprit.name), "moved": len(leaks), "largest": max(leaks)},
        )


def _direct_leak(
    flow: Flow, alignment: Alignment, trace: dict[int, ChangedElements], latents: set[int]
) -> Operator | None:
    """Return the operator that spreads the change to other positions, on a path to the loss that keeps positions apart.

    A path through a summary of the sequence, a routing decision or one of `latents` does not count.
    """
    steps, rows = alignment.sequence.shape[alignment.time_axis], alignment.sequence.shape[1 - alignment.time_axis]

    def has_time_axis(shape: tuple[int, ...]) -> bool:
        lengths = range(min(alignment.length, steps - 1), steps + 2)
        return any(size in lengths for size in shape) or (shape[:1] > (0,) and shape[0] / rows in lengths)

    sources: dict[int, Operator] = {}
    summarised: set[int] = set()
    for index, changed in trace.items():
        operator = flow.operators[index]
        recurrent = operator.within is not None and operator.within.kind in _RECURRENT
        padded = "pad" in operator.name or operator.name in ("convolution", "slice", "cat")
        edges = [(parent, value) for value in operator.inputs for parent in flow.producers(value) if parent in trace]
        positional = [p for p, v in edges if paths.is_float(v) and (recurrent or padded or has_time_axis(v.shape))]
        source = next((sources[parent] for parent in positional if parent in sources), None)
        if source is not None and index in latents:
            summarised.add(index)
        elif source is not None:
            sources[index] = source
        elif operator is not alignment.entry_operator and any(p in summarised or p not in positional for p, _ in edges):
            summarised.add(index)
        # Attention scores have two time axes, so one changed position alters both a row and a column.
        elif has_time_axis(changed.shape) and changed.share * steps > SPREAD * max(changed.shape.count(steps), 1):
            sources[index] = operator
    return next((sources[index] for index in flow.producers(alignment.predictions) if index in sources), None)


def _summary(flow: Flow, trace: dict[int, ChangedElements]) -> Operator | None:
    """Return the first operator that pools over the positions."""
    pools = (flow.operators[index] for index, changed in trace.items() if changed.share > 0.5)
    return next((each for each in pools if each.name in ("mean", "sum", "amax", "max") or "pool" in each.name), None)


def _is_undecoded(flow: Flow, trace: dict[int, ChangedElements], summary: Operator | None) -> bool:
    """Return whether the summary carries a gradient and reaches the predictions without a decoder.

    An autoencoder gives its summary to a decoder, and a quantiser's scale carries no gradient. Neither is a leak.
    """
    if summary is None or not flow.live.get(summary.index) or len(summary.outputs[0].shape) < 2:
        return False
    later = [flow.operators[index] for index in trace if index > summary.index]
    recurrent = any(each.within is not None and each.within.kind.startswith(_RECURRENT) for each in later)
    return not recurrent and not any(each.name.startswith(_DECODERS) for each in later)
