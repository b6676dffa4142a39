"""A layer is trained, but its model's `state_dict()` leaves it out.

The layer is kept in a plain list or dict, so it is not saved, loaded, moved by `to()` or switched by `eval()`. If no
optimizer holds it either, `update/not-in-optimizer` reports that. The rule does not report a layer that is saved by
itself, or as a part of another model. The finding is only a note for a layer that several models share, which a program
may hide from each of them on purpose, and for a single tensor, which is often saved beside the model's state.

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

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.loop import StateTaken
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Parameter, Rule, Severity, Site, on


class UnregisteredLayer(Rule):
    name = "model/unregistered-layer"
    examines = "state_dict() call"
    if_absent = "the program does not call a model's state_dict() after it has trained"

    def start(self) -> None:
        self._saved: WeakSet[Parameter] = WeakSet()
        self._left_out: BoundedDict[Site | None, tuple[list[Parameter], Site | None]] = BoundedDict(lambda: ([], None))
        """For each finding's line, the parameters that are left out, and the line that takes the state."""
        self._first_user: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._shared: WeakSet[Parameter] = WeakSet()

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        shared = len(self._shared)
        for call in (each for each in flow.tape.model_calls if each.batch is not None):
            given = (value.parameter for index in call.operators for value in flow.operators[index].inputs)
            for parameter in filter(None, given):
                if self._first_user.setdefault(parameter, call.module) != call.module:
                    self._shared.add(parameter)
        if len(self._shared) > shared:
            self._judge()

    @on(StateTaken)
    def on_state_taken(self, fact: StateTaken) -> None:
        self.examined()
        self._saved.update(fact.parameters)
        changed = (p for p in fact.left_out if self.run.is_trained(p) and self.run.histories[p].moved)
        if lost := [parameter for parameter in changed if parameter not in self._saved]:
            self._left_out.setdefault(lost[0].made_at, (lost, fact.site))
        self._judge()

    def _judge(self) -> None:
        for site, (parameters, taken_at) in list(self._left_out.items()):
            lost = [parameter for parameter in parameters if parameter not in self._saved]
            if not lost:
                del self._left_out[site]
                self.withdraw(site)
                continue
            # gradsleuth puts brackets in the name of whatever a list or a dict holds.
            own_layers = [p for p in lost if (p.declared or "[" in p.name) and p not in self._shared]
            details = ["a module does not register tensors that are kept in a plain attribute, list or dict"]
            if not own_layers:
                details.append("this is harmless if they are saved in some other way, or are not needed later")
            self.report(
                Severity.WARNING if own_layers else Severity.NOTE,
                f"state_dict() leaves out {wording.names(lost)}, which training has changed",
                at=site,
                fix="keep the layers in an nn.ModuleList or nn.ModuleDict, and tensors as nn.Parameter",
                related=[(taken_at, "the model's state is taken here")],
                parameters=lost,
                details=details,
                evidence={"parameters": len(lost)},
            )
