"""A gradient is copied from one device to another in every backward pass.

`.to()` is a part of the graph, so the gradient is copied back to the device that the value came from. The finding is a
warning, from 256 bytes, if a tensor that is itself trained was left on the host (the CPU). It is a note for a batch
that requires a gradient, for activations, as in model parallelism, and for weights that appear to be offloaded: those
of a layer, three or more matrices on one line, or any whose line, function or class has "offload" in it.

Bad:

    weights = torch.zeros(8, 1024, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(x.to(device) @ weights.to(device), y.to(device)).backward()
        optimizer.step()

Good:

    weights = torch.zeros(8, 1024).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weights], lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(x.to(device) @ weights, y.to(device)).backward()
        optimizer.step()
"""

import math
from dataclasses import dataclass, field

from gradsleuth.analysis.code import hints
from gradsleuth.facts import units
from gradsleuth.facts.tape import Node, Phase, Tape, Transfer
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Parameter, Severity, Site, on
from gradsleuth.rules.device import offloading
from gradsleuth.rules.device.accelerator import AcceleratorRule

MIN_TAPES = 3
WARNING_BYTES = 256  # The host waits for a copy of any size, but less is a temperature or a few mixing weights.
NOTE_BYTES = 1_000  # This is above the one number that a loss sends back if it is added up on the host.


@dataclass
class _Crossing:
    """The gradients that one line copied back to another device in one backward pass."""

    transfers: list[Transfer] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    inputs: bool = False
    """True if the gradient goes to a leaf that is new on each step, such as a batch."""


class GradientCrosses(AcceleratorRule):
    name = "device/gradient-crosses"
    examines = "step that was recorded operator by operator"
    explains = ("device/uploaded-again",)
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._seconds: BoundedDict[Site | None, list[float]] = BoundedDict(list)
        self._leaves: set[Parameter | None] = set()
        """The leaves of the previous tape. A weight stays the same leaf, and an input is a new leaf on each step."""

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        self.examined()
        earlier_leaves, self._leaves = self._leaves, {node.parameter for node in tape.nodes}
        for site, crossing in _crossings(tape, earlier_leaves).items():
            took = sum(transfer.seconds for transfer in crossing.transfers)
            seconds = self._seconds[site] = [*self._seconds[site][-MIN_TAPES:], took]
            size = sum(transfer.size for transfer in crossing.transfers)
            if len(seconds) >= MIN_TAPES and size >= (WARNING_BYTES if crossing.parameters else NOTE_BYTES):
                self._report(tape, site, crossing, size, min(seconds))

    def _report(self, tape: Tape, site: Site | None, crossing: _Crossing, size: int, seconds: float) -> None:
        first, parameters = crossing.transfers[0], crossing.parameters
        subject = wording.names(parameters) if parameters else "the tensor moved here"
        fix = "if the split between devices is not intended, keep this part of the computation on one device"
        shapes = [parameter.shape for parameter in set(parameters)]
        mistaken = first.target == "cpu" and bool(parameters) and not offloading.is_likely(site, parameters, shapes)
        details = [f"the copy takes {wording.duration(seconds)} a step, and the host waits for it"]
        if mistaken:
            fix = "make the tensor on the device, and only then let it require a gradient"
        elif crossing.inputs and not parameters:
            details.append("the gradient goes to a batch that requires one")
            fix = "call requires_grad_() after the move, or not at all if the batch's gradient is not needed"
        made_at = next((each.made_at or _definition(each, tape) for each in parameters), None)
        route = f"from {first.source} to {first.target}"
        self.report(
            Severity.WARNING if mistaken else Severity.NOTE,
            f"the gradient of {subject}, {units.size(size)}, goes {route} on every step",
            at=site,
            fix=fix,
            related=[(made_at, f"the tensor is made here, on {first.target}"), (tape.site, "backward() runs here")],
            parameters=parameters,
            details=details,
            evidence={"bytes_a_step": size, "seconds_a_step": seconds, "source": first.source, "target": first.target},
        )


def _crossings(tape: Tape, earlier_leaves: set[Parameter | None]) -> dict[Site | None, _Crossing]:
    copies = [each for each in tape.operators if each.phase is Phase.BACKWARD and each.transfer and each.transfer.size]
    nodes = {node.sequence: node for node in tape.nodes if node.name.startswith(("ToCopy", "Copy"))} if copies else {}
    found: dict[Site | None, _Crossing] = {}
    for operator in copies:
        node = nodes.get(operator.sequence or 0)
        if node is None or node.site is None or operator.transfer is None:
            continue
        crossing = found.setdefault(node.site, _Crossing())
        crossing.transfers.append(operator.transfer)
        parameter = _sole_parameter(tape, node)
        if parameter is not None and math.prod(parameter.shape) == math.prod(operator.inputs[0].shape):
            if parameter.optimizers or parameter in earlier_leaves:
                crossing.parameters.append(parameter)
            else:
                crossing.inputs = True
    return found


def _sole_parameter(tape: Tape, node: Node) -> Parameter | None:
    """Return the parameter that a node leads to, or None if the graph branches on the way."""
    while node.parameter is None:
        parents = {edge for edge in node.edges if edge is not None}
        if len(parents) != 1:
            return None
        node = tape.nodes[parents.pop()]
    return node.parameter


def _definition(parameter: Parameter, tape: Tape) -> Site | None:
    name = parameter.name.rpartition(".")[2]
    return next(iter(hints.definitions(tape.site.file, [name])), None) if tape.site else None
