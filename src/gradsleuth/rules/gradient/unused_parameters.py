"""An optimizer holds parameters that no backward pass has reached.

A layer that is built and then skipped in `forward` is either unnecessary or a forgotten call. Spare heads are
common and harmless, so the finding is a note, given at the end of the run.

Bad:

    spare = nn.Linear(3, 3)
    optimizer.add_param_group({"params": spare.parameters()})
    for x, y in batches:
        train_on(x, y)

Good:

    model.append(nn.Linear(3, 3))
    optimizer.add_param_group({"params": model[-1].parameters()})
    for x, y in batches:
        train_on(x, y)
"""

from gradsleuth.facts.loop import End
from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Optimizer, Parameter, PlotKind, Rule, Severity, on

UPDATES = 5  # A run with fewer updates than this may not have taken every branch of the model.


class UnusedParameters(Rule):
    name = "gradient/unused-parameters"
    examines = "parameter tensor"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    needs_updates = UPDATES

    def start(self) -> None:
        self._trainable: BoundedDict[Optimizer, list[Parameter]] = BoundedDict(list)

    def why_not_applicable(self) -> str | None:
        return None if self.run.optimizers_seen else "the program has no torch.optim optimizer"

    def why_not_checked(self) -> str | None:
        return super().why_not_checked() or (None if self.run.ending else "it is judged when the run ends")

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        self._trainable[fact.optimizer] = [p for p, change in fact.changes.items() if change.trainable]

    @on(End)
    def on_end(self, _: End) -> None:
        for optimizer, trainable in self._trainable.items():
            held = {each: self.run.histories[p].updates for p in trainable for each in p.as_written()}
            self.examined(count=sum(updates >= UPDATES for updates in held.values()))
            unused = [p for p, updates in held.items() if updates >= UPDATES and self._is_unused(p)]
            if unused:
                self.report(
                    Severity.NOTE,
                    f"{wording.names(unused)} got no gradient on any step that gradsleuth measured",
                    at=unused[0].made_at or optimizer.built_at,
                    fix="call the layer in forward() if it is meant to be used; otherwise remove or freeze it",
                    related=[(optimizer.built_at, "this optimizer holds the parameters")],
                    parameters=unused,
                    details=[f"{len(unused)} of {optimizer.kind}'s {len(held)} trainable parameter tensors are unused"],
                    evidence={"parameters": len(unused), "updates": held[unused[0]]},
                )

    def _is_unused(self, parameter: Parameter) -> bool:
        history = self.run.histories[parameter]
        # FSDP1 gives a zero gradient to a unit's unused parameters, so weight decay still moves them.
        return not (history.passes or history.nonzero or (history.moved and not parameter.sharded))
