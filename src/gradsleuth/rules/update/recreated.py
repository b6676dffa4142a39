"""A parameter is created again on every step.

Each new tensor gets one gradient and is thrown away. The optimizer never holds it, so the layer stays random, or
keeps its starting values.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(nn.Linear(3, 3)(model(x)), y).backward()
        optimizer.step()

Good:

    head = nn.Linear(3, 3)
    optimizer.add_param_group({"params": head.parameters()})
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(head(model(x)), y).backward()
        optimizer.step()
"""

from dataclasses import dataclass

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.analysis.loop.orphans import orphans
from gradsleuth.facts.subjects import ParameterOrigin
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Parameter, Rule, Severity, Site, on

UPDATES = 3  # A model that grows adds a layer now and then, but not on this many updates in a row.


@dataclass
class _CreationLine:
    newest: int = -1
    """The serial number of the latest parameter that this line created."""
    updates: int = 0


class Recreated(Rule):
    name = "update/parameter-recreated"
    explains = (
        "update/not-in-optimizer",
        "update/wrong-parameters",
        "gradient/unused-parameters",
        "gradient/no-gradient",
        "gradient/loss-cut",
    )
    needs_updates = UPDATES

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, _CreationLine] = BoundedDict(_CreationLine)
        self._first_used_at: dict[Parameter, Site | None] = {}

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        operators = (flow.operators[index] for index in reversed(flow.parents))
        self._first_used_at = {v.parameter: o.site for o in operators for v in o.inputs if v.parameter}

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        if any(origin.differentiated for origin in fact.passes):
            return  # Gradient matching draws a new network for each step, and trains through its gradients.
        created: dict[Site | None, list[Parameter]] = {}
        for parameter in orphans(fact, self.run.histories):
            history = self.run.histories[parameter]
            own = (
                parameter.origin is ParameterOrigin.INITIALISED or parameter.made_in_forward or parameter.model is None
            )
            if (
                parameter.declared
                and own
                and history.passes == 1
                and not (parameter.gradient_read or history.held or history.moved)
            ):
                created.setdefault(parameter.made_at or self._first_used_at.get(parameter), []).append(parameter)
        created.pop(None, None)
        for site, parameters in created.items():
            line = self._lines[site]
            if min(parameter.serial for parameter in parameters) <= line.newest:
                continue
            line.newest, line.updates = max(parameter.serial for parameter in parameters), line.updates + 1
            if line.updates == UPDATES:
                self._report(site, parameters, fact)

    def _report(self, site: Site | None, parameters: list[Parameter], fact: GradientsApplied) -> None:
        optimizer = fact.update.optimizer
        norm = wording.total_norm(self.run.histories[parameter].norm for parameter in parameters)
        replaced = [parameter for parameter in optimizer.parameters if parameter.replaced_at == site]
        nameless = len(parameters) > 1 and all(p.name == f"tensor{list(p.shape)}" for p in parameters)
        created = f"{len(parameters):,} parameter tensors" if nameless else wording.names(parameters)
        self.report(
            Severity.ERROR,
            f"every step creates {created} again, so no update ever reaches them",
            at=site,
            fix="create parameters once, in __init__, before the optimizer; in forward(), compute with plain tensors",
            related=[(optimizer.built_at, "this optimizer does not hold the new tensors")],
            parameters=[*parameters, *replaced],
            details=[f"{UPDATES} updates each found new tensors; the latest had gradient norm {wording.figure(norm)}"],
            evidence={"updates": UPDATES, "gradient_norm": norm},
        )
