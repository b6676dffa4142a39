"""A parameter is created again on every step.

Each new tensor gets one gradient and is thrown away. The optimizer never holds it, so the layer stays random, or
keeps its starting values. The finding is a note if the step also calls `torch.autograd.grad`, as gradient matching does
with a new network on every step.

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

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.subjects import ParameterOrigin
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, Severity, Site, on
from gradsleuth.rules.loop.scope import UpdateRule

UPDATES = 3  # A model that grows adds a layer now and then, but not on this many updates in a row.


class Recreated(UpdateRule):
    name = "update/parameter-recreated"
    examines = "optimizer step"
    explains = (
        "update/not-in-optimizer",
        "update/wrong-parameters",
        "gradient/unused-parameters",
        "gradient/no-gradient",
        "gradient/loss-cut",
    )
    needs_updates = UPDATES

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, tuple[int, int]] = BoundedDict(lambda: (-1, 0))
        """For each line, the serial number of its newest parameter, and how many updates have found new ones."""
        self._first_used_at: dict[Parameter, Site | None] = {}

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        self._first_used_at = {v.parameter: o.site for o in reversed(flow.forward) for v in o.inputs if v.parameter}

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        self.examined()
        # Gradient matching draws a new network for each step, and trains through its gradients.
        differentiates = any(origin.differentiated for origin in fact.passes)
        created: dict[Site | None, list[Parameter]] = {}
        for parameter in self.run.histories.orphans(fact):
            history = self.run.histories[parameter]
            initialised = parameter.origin is ParameterOrigin.INITIALISED
            own = initialised or parameter.made_in_forward or parameter.model is None
            put_to_use = parameter.gradient_read or history.held or history.moved
            if parameter.declared and own and history.passes == 1 and not put_to_use:
                created.setdefault(parameter.made_at or self._first_used_at.get(parameter), []).append(parameter)
        created.pop(None, None)
        for site, parameters in created.items():
            newest, updates = self._lines[site]
            if min(parameter.serial for parameter in parameters) > newest:
                self._lines[site] = (max(parameter.serial for parameter in parameters), updates + 1)
                if updates + 1 == UPDATES:
                    self._report(site, parameters, fact.update.optimizer, differentiates)

    def _report(self, site: Site | None, parameters: list[Parameter], optimizer: Optimizer, may_be_meant: bool) -> None:
        norm = wording.total_norm(self.run.histories[parameter].norm for parameter in parameters)
        replaced = [parameter for parameter in optimizer.parameters if parameter.replaced_at == site]
        nameless = len(parameters) > 1 and all(p.name == f"tensor{list(p.shape)}" for p in parameters)
        created = f"{len(parameters):,} parameter tensors" if nameless else wording.names(parameters)
        self.report(
            Severity.NOTE if may_be_meant else Severity.ERROR,
            f"every step creates {created} again, so no update ever reaches them",
            at=site,
            fix="create parameters once, in __init__, before the optimizer; in forward(), compute with plain tensors",
            related=[(optimizer.built_at, "this optimizer does not hold the new tensors")],
            parameters=[*parameters, *replaced],
            details=[f"{UPDATES} updates each found new tensors; the latest had gradient norm {wording.figure(norm)}"],
            evidence={"updates": UPDATES, "gradient_norm": norm},
        )
