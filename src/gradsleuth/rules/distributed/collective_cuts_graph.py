"""A collective's result goes into the loss, and no gradient comes back through it.

`all_gather` and similar collectives fill tensors that have no graph, so the layers that computed their input learn
nothing from that term of the loss. The rule does not report a program that puts the rank's own tensor back among the
results, scores its own tensor against them, or gathers a detached tensor or a metric.

Bad:

    encoder, head = DistributedDataParallel(model[:2]), DistributedDataParallel(model[2])
    for x, y in batches[rank::2]:
        optimizer.zero_grad()
        features, parts = encoder(x), [torch.empty(16, 16) for _ in range(2)]
        dist.all_gather(parts, features)
        spread = torch.cat(parts).std(0).mean()
        (loss_fn(head(features), y) - spread).backward()
        optimizer.step()

Good:

    encoder, head = DistributedDataParallel(model[:2]), DistributedDataParallel(model[2])
    for x, y in batches[rank::2]:
        optimizer.zero_grad()
        features, parts = encoder(x), [torch.empty(16, 16) for _ in range(2)]
        dist.all_gather(parts, features)
        parts[rank] = features
        spread = torch.cat(parts).std(0).mean()
        (loss_fn(head(features), y) - spread).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph import terms
from gradsleuth.analysis.graph.flow import UNSEEN, Flow
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.tape import Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Parameter, Severity, Site, on
from gradsleuth.rules.distributed.several_ranks import RankRule

_GATHERS = {
    "c10d.allgather_": "all_gather()",
    "c10d._allgather_base_": "all_gather_into_tensor()",
    "c10d.gather_": "gather()",
    "c10d.alltoall_base_": "all_to_all_single()",
    "c10d._reduce_scatter_base_": "reduce_scatter_tensor()",
}
"""Each of these operators takes the tensors that it fills first, and the tensor that it sends last."""


class CollectiveCutsGraph(RankRule):
    name = "distributed/collective-cuts-graph"
    examines = "call of a collective that gathers or scatters"
    if_absent = "no training step gathers or scatters a tensor"
    needs_tapes = 1
    explains = (
        "gradient/loss-cut",
        "gradient/no-gradient",
        "gradient/dead-term",
        "gradient/unused-term",
        "gradient/always-zero",
        "gradient/unused-parameters",
        "distributed/unused-parameters",
        "distributed/replicas-drift",
    )

    def start(self) -> None:
        self._cut_off: BoundedDict[Site | None, list[Parameter]] = BoundedDict(list)

    @on(MeasuredBackward)
    def on_measured_backward(self, _: MeasuredBackward) -> None:
        """Withdraw a finding if another loss trains the parameters, as when samples are gathered only for a critic."""
        for site, parameters in list(self._cut_off.items()):
            if any(self.run.histories[parameter].nonzero for parameter in parameters):
                del self._cut_off[site]
                self.withdraw(site)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        gathers = [o for o in flow.operators if o.name in _GATHERS and o.index in flow.parents and o.call is None]
        sent = {o.index: _reached(flow, o.inputs[-1]) & ~UNSEEN for o in gathers if o.inputs}
        if any(sent.values()) and len(flow.tape.roots) != 1:
            self.decline("backward() starts from several tensors; add them up to one loss", flow.tape.site)
            return
        self.examined(flow.tape.site, count=len(gathers))
        if not any(sent.values()):
            return
        loss = flow.tape.roots[0]
        parts = [t.value for t in terms.split(flow, loss) if t.value is not None and not terms.is_muted(flow, t)]
        loss_reaches = _reached(flow, loss)
        cuts: dict[Site | None, tuple[Operator, int]] = {}  # Each line's first gather, and the mask of all its cuts.
        readers = {gather.index: _readers(flow, gather) for gather in gathers if sent.get(gather.index)}
        for part in parts:
            behind = flow.behind(flow.producers(part))
            feeding = [index for index, each in readers.items() if not each.isdisjoint(behind)]
            reached = _reached(flow, part) if feeding else 0
            # Two towers may each get their gradient from the term in which the other is gathered.
            dead = not any(reached & sent[index] for index in feeding)
            for index in feeding if not reached & UNSEEN else ():
                unreached = flow.parameters(sent[index] & ~loss_reaches)
                trained = flow.mask(parameter for parameter in unreached if self.run.histories[parameter].nonzero)
                if cut := sent[index] & ~trained & ~(reached if dead else loss_reaches):
                    gather, mask = cuts.get(flow.operators[index].site, (flow.operators[index], 0))
                    cuts[gather.site] = (gather, mask | cut)
        for gather, mask in cuts.values():
            if not self.has_reported(gather.site):
                self._report(flow, gather, mask, readers[gather.index], loss_reaches)

    def _report(self, flow: Flow, gather: Operator, mask: int, readers: set[int], loss_reaches: int) -> None:
        parameters, call = flow.parameters(mask), _GATHERS[gather.name]
        used = (flow.operators[min(readers & flow.feeding)].site, "the results are used here, without a graph")
        self._cut_off[gather.site] = [] if mask & loss_reaches else parameters
        scope = "a term of the loss" if mask & loss_reaches else "the loss"
        shape = wording.shape(gather.inputs[-1].shape)
        self.report(
            Severity.WARNING,
            f"{call} cuts {scope} off from {wording.names(parameters)}",
            at=gather.site,
            fix="use the collective of torch.distributed.nn.functional, or put this rank's own tensor back among the "
            "results; if no gradient is intended, detach the input",
            related=[used, (flow.tape.site, "backward() runs here")],
            parameters=parameters,
            details=[f"the input of shape {shape} requires a gradient, and gets none through this collective"],
            evidence={"operator": call, "parameters": len(parameters)},
        )


def _readers(flow: Flow, gather: Operator) -> set[int]:
    """Return the operators that read a gather's results. They are matched by storage, since results may be views."""
    filled = {value.storage for value in gather.inputs[:-1]} - {None}
    later = (flow.operators[index] for index in flow.parents if index > gather.index)
    return {operator.index for operator in later if any(value.storage in filled for value in operator.inputs)}


def _reached(flow: Flow, start: Value) -> int:
    """Return the parameters that a gradient reaches from `start`, as `Flow.live_of` does, but stop at collectives.

    A collective's result may get a graph node that passes nothing on. With `find_unused_parameters`, DDP clones all
    outputs in one custom Function, which keeps their gradients apart, so the search goes through that Function.
    """
    mask, seen, stack = 0, set[int](), [start]
    while stack:
        value = stack.pop()
        live, producers = flow.live_of(value), flow.producers(value)
        mask |= 0 if producers else live
        for operator in (flow.operators[index] for index in producers if live and index not in seen):
            seen.add(operator.index)
            if operator.call is not None and "DDPSink" not in operator.call.name:
                mask |= live
            elif operator.name not in _GATHERS:
                stack += operator.inputs
    return mask
