"""The model computes with a copy of a parameter that was made once, and the copy never changes.

`nn.Parameter(...).to(device)`, `.float()` or a product gives a plain non-leaf tensor. A module does not register that
tensor, so no optimizer gets it. If an optimizer does hold the original, it updates a tensor that the model no longer
reads. The same happens with `torch.autocast` around the whole loop, because autocast caches its casts.

Bad:

    model.gain = nn.Parameter(torch.ones(3, dtype=torch.float64)).to(torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x) * model.gain, y).backward()
        optimizer.step()

Good:

    model.gain = nn.Parameter(torch.ones(3, dtype=torch.float64).to(torch.float32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x) * model.gain, y).backward()
        optimizer.step()
"""

import re

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.rules import wording
from gradsleuth.rules.base import Parameter, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import UpdateRule

UPDATES = 4  # Some loops, such as adversarial ones, reuse one graph for two or three updates.

_CASTS = ("ToCopyBackward", "CloneBackward")
# A view shares the parameter's memory, so it follows every update.
_VIEWS = re.compile(
    "View|TBackward|Transpose|Permute|Expand|Slice|Select|Squeeze|Unsqueeze|AsStrided|Alias|Split|Unbind|Reshape"
    "|Diagonal|Unfold"
)


class NonLeaf(UpdateRule):
    name = "update/non-leaf-parameter"
    examines = "optimizer step"
    plots = (PlotKind.UPDATES,)
    explains = ("update/not-in-optimizer", "update/wrong-parameters")
    needs_updates = UPDATES

    def start(self) -> None:
        self._uses: WeakKeyDictionary[Parameter, tuple[int, int]] = WeakKeyDictionary()
        """The newest graph node that consumes each parameter, and for how many updates that node has stayed."""
        self._copied_at: dict[int | None, Site | None] = {}

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        if not self._copied_at:  # Autocast makes its copies in the first forward pass.
            casts = (operator for operator in flow.forward if operator.name == "_to_copy")
            self._copied_at = {cast.sequence: cast.site for cast in casts if cast.inputs[0].parameter}

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        if not fact.passes:
            return
        self.examined()
        latest, optimizer = fact.passes[-1], fact.update.optimizer
        found: dict[Site | None, list[Parameter]] = {}
        for parameter, use in latest.reached.items():
            if parameter.optimizers and optimizer not in parameter.optimizers:
                continue
            node, count = self._uses.get(parameter, (-1, 0))
            self._uses[parameter] = (use.last, count + 1 if node == use.last else 1)
            if self._uses[parameter][1] != UPDATES or parameter.sharded or not use.node:
                continue
            if parameter.optimizers:
                stale = use.node.startswith(_CASTS) or (not _VIEWS.match(use.node) and parameter.unregistered)
            else:
                meant_to_learn = parameter.declared or (parameter.unregistered and not latest.differentiated)
                stale = meant_to_learn and not self.run.histories[parameter].moved
            if stale:
                made_at = self._copied_at.get(use.last) if not parameter.unregistered else None
                found.setdefault(made_at or parameter.made_at or optimizer.built_at, []).append(parameter)
        for site, parameters in found.items():
            use = latest.reached[parameters[0]]
            how = "a cast such as .to()" if use.node.startswith("ToCopy") else use.node.partition("Backward")[0].lower()
            held = bool(parameters[0].optimizers)
            effect = "the optimizer moves only the original" if held else "no optimizer holds the original"
            norm = wording.total_norm(self.run.histories[parameter].norm for parameter in parameters)
            detail = f"one copy was used for {UPDATES} updates, with gradient norm {wording.figure(norm)}; {effect}"
            names = wording.names(parameters)
            if held and use.last in self._copied_at:
                message = f"one autocast block spans several updates, so the model keeps using its old copy of {names}"
                fix = "enter torch.autocast again for each forward pass: it keeps its casts until the block ends"
                related = (fact.update.site, "the weights are updated here, inside that block")
            else:
                message = f"the model uses a non-leaf copy of {names}, made once by {how}"
                fix = "convert the data first and wrap it last: nn.Parameter(data.to(...))"
                related = (optimizer.built_at, "this optimizer cannot change the copy")
            self.report(
                Severity.ERROR,
                message,
                at=site,
                fix=fix,
                related=[related],
                parameters=parameters,
                details=[detail],
                evidence={"operator": use.node, "gradient_norm": norm, "updates": UPDATES},
            )
