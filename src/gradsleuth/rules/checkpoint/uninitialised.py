"""The model computes with a parameter or buffer to which nothing has written.

`to_empty()`, `skip_init()` and `torch.empty()` give a tensor memory, and leave in it whatever was there before.
`load_state_dict()` fills only what the checkpoint holds, which never includes a buffer with `persistent=False`, such as
rotary frequencies. `from_pretrained()` leaves such tensors to the model's `_init_weights()`. The memory often holds
zeros or small numbers, so the model trains, badly and differently in each run.

A tensor that is overwritten before it is read, such as a cache, is not reported. For a buffer, the finding is a note if
the program writes through `.data`, since that may have stored the very values that were there.

Bad:

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.ones(3), persistent=False)
        def forward(self, x):
            return x * (1 + self.factor.nan_to_num().clamp(0, 1))
    weights = copy.deepcopy(model.append(Scale()).state_dict())
    model.to_empty(device="cpu")
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)

Good:

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.ones(3), persistent=False)
        def forward(self, x):
            return x * (1 + self.factor.nan_to_num().clamp(0, 1))
    weights = copy.deepcopy(model.append(Scale()).state_dict())
    model.to_empty(device="cpu")
    model.load_state_dict(weights)
    model[-1].factor.fill_(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

import ast

from gradsleuth.analysis.code import source
from gradsleuth.facts.checkpoints import AllocationChecked, EmptyAllocation, UnwrittenRead
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, Rule, Severity, on


class Uninitialised(Rule):
    name = "checkpoint/uninitialised-tensor"
    examines = "call that leaves a model's tensors uninitialised"
    if_absent = "no tensor of a model comes from to_empty(), from_pretrained() or torch.empty()"
    explains = (
        "numerics/born-in-forward",
        "numerics/in-the-data",
        "numerics/divergence",
        "gradient/always-zero",
        "gradient/exploding",
        "model/dead-layer",
        "model/stalled",
    )
    requires = (Component.UNWRITTEN_TENSORS,)

    def start(self) -> None:
        self._reads: BoundedDict[EmptyAllocation, list[UnwrittenRead]] = BoundedDict(list)

    @on(AllocationChecked)
    def on_allocation_checked(self, fact: AllocationChecked) -> None:
        if fact.is_known:
            self.examined()
        else:
            call = fact.allocation.call
            self.decline(f"a tensor from {call} was not written, and the operators that may read it were not seen")

    @on(UnwrittenRead)
    def on_unwritten_read(self, fact: UnwrittenRead) -> None:
        reads, allocation = self._reads[fact.allocation], fact.allocation
        reads.append(fact)
        first, more = reads[0], f" and {len(reads) - 1} more like it" * (len(reads) > 1)
        details = [f"nothing wrote to it between {allocation.call} and {wording.operator(first.operator)}"]
        if not first.persistent:
            details.append("it is a buffer with persistent=False, so no checkpoint holds it")
        self.report(
            Severity.NOTE if all(map(_may_be_written, reads)) else Severity.WARNING,
            f"the model computes with {first.name}{more}, which {allocation.call} has left uninitialised",
            at=allocation.site,
            fix=_fix(first),
            related=[
                (first.made_at if first.made_at != allocation.site else None, "it is made here"),
                (first.read_at, "it is read here"),
            ],
            details=details,
            evidence={"tensors": len(reads)},
        )


def _fix(read: UnwrittenRead) -> str:
    if read.allocation.call == "from_pretrained()":
        return "give it its values in the model's _init_weights()"
    if read.allocation.call != "to_empty()":
        return "initialise it with a function of torch.nn.init, or make it with torch.zeros() or torch.randn()"
    return "load it or initialise it after to_empty()" if read.persistent else "compute it again after to_empty()"


def _may_be_written(read: UnwrittenRead) -> bool:
    """Capture sees a parameter's `.data` being used, and not a buffer's."""
    files = {read.class_file, *(site.file for site in (read.allocation.site, read.made_at) if site is not None)}
    nodes = (node for file in files if file and read.parameter is None for node in source.all_nodes(file))
    return any(_writes_through_data(node) for node in nodes)


def _writes_through_data(node: ast.AST) -> bool:
    is_write = isinstance(node, ast.Attribute) and node.attr.endswith("_")
    is_write |= isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_write and getattr(getattr(node, "value", None), "attr", None) == "data"
