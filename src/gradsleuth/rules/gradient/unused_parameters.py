"""An optimizer holds parameters that no backward pass has reached.

A layer that is built and then skipped in `forward` is dead weight, or a forgotten call. Spare heads are
common and harmless, so this is a note, given at the end of the run.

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

from __future__ import annotations

from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import End
from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.facts.subjects import Optimizer, Parameter
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

UPDATES = 5  # Fewer may not have come to every branch.


class UnusedParameters(Rule):
    name = "gradient/unused-parameters"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    needs_updates = UPDATES

    def start(self) -> None:
        self._trainable: BoundedDict[Optimizer, list[Parameter]] = BoundedDict(list)

    @on(MeasuredUpdate)
    def updated(self, fact: MeasuredUpdate) -> None:
        self._trainable[fact.optimizer] = [p for p, change in fact.changes.items() if change.trainable]

    @on(End)
    def ended(self, _: End) -> None:
        for optimizer, trainable in self._trainable.items():
            held = {each: self.run.histories[p].updates for p in trainable for each in p.as_written()}
            unused = [p for p, updates in held.items() if updates >= UPDATES and self._is_unused(p)]
            if unused:
                self.report(
                    Severity.NOTE,
                    f"{wording.names(unused)} got no gradient on any measured step",
                    at=unused[0].made_at or optimizer.built_at,
                    fix="call the layer in forward() if it is meant to be used; otherwise remove or freeze it",
                    related=[(optimizer.built_at, "this optimizer holds them for training")],
                    parameters=unused,
                    details=[f"{len(unused)} of the {len(held)} trainable parameters of this {optimizer.kind}"],
                    evidence={"parameters": len(unused), "updates": held[unused[0]]},
                )

    def _is_unused(self, parameter: Parameter) -> bool:
        history = self.run.histories[parameter]
        # FSDP1 gives zeros to what a unit does not use, so weight decay moves it.
        return not (history.passes or history.nonzero or (history.moved and not parameter.sharded))
