"""A layer is trained, but its model's `state_dict()` leaves it out.

The layer is kept in a plain list or dict, so it is not saved, loaded, moved by `to()` or switched by `eval()`. If no
optimizer holds it either, `update/not-in-optimizer` reports that. The rule does not report a layer that is saved by
itself, or as a part of another model.

Bad:

    model.extra = [nn.Linear(3, 3)]
    optimizer.add_param_group({"params": model.extra[0].parameters()})
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model.extra[0](model(x)), y).backward()
        optimizer.step()
    checkpoint = model.state_dict()

Good:

    model.extra = [nn.Linear(3, 3)]
    optimizer.add_param_group({"params": model.extra[0].parameters()})
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model.extra[0](model(x)), y).backward()
        optimizer.step()
    checkpoint = model.state_dict(), model.extra[0].state_dict()
"""

from weakref import WeakSet

from gradsleuth.facts.loop import StateTaken
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Parameter, Rule, Severity, Site, on


class UnregisteredLayer(Rule):
    name = "model/unregistered-layer"
    needs_updates = 1

    def start(self) -> None:
        self._saved: WeakSet[Parameter] = WeakSet()
        self._left_out: BoundedDict[Site | None, list[Parameter]] = BoundedDict(list)

    @on(StateTaken)
    def on_state_taken(self, fact: StateTaken) -> None:
        self._saved.update(fact.parameters)
        for site, parameters in list(self._left_out.items()):
            if all(parameter in self._saved for parameter in parameters):
                self.withdraw(site)
        listed = (p for p in fact.left_out if "[" in p.name)  # A lone tensor is often saved beside the state.
        lost = [p for p in listed if p.optimizers and self.run.histories[p].moved and p not in self._saved]
        if lost and not self.has_reported(lost[0].made_at):
            self._left_out[lost[0].made_at] = lost
            self.report(
                Severity.WARNING,
                f"state_dict() leaves out {wording.names(lost)}, which training has changed",
                at=lost[0].made_at,
                fix="keep the layers in an nn.ModuleList or nn.ModuleDict, and tensors as nn.Parameter",
                related=[(fact.site, "the model's state is taken here")],
                parameters=lost,
                details=["a module does not register tensors that are kept in a plain attribute, list or dict"],
                evidence={"parameters": len(lost)},
            )
