"""A `state_dict()` is kept to be saved later, and training changes it in the meantime.

`state_dict()` returns the model's own memory, and so does a shallow copy of it. If it is kept as the best weights so
far and saved after further updates, the file holds the last weights. A `state_dict()` that is taken before the first
update is not reported, since a program may build its checkpoint once and save it again and again.
`update/copy-shares-weights` reports such a dict when it is loaded.

Bad:

    import os
    for number, (x, y) in enumerate(batches):
        train_on(x, y)
        if number == 20:
            best = model.state_dict()
    torch.save(best, os.devnull)

Good:

    import os
    for number, (x, y) in enumerate(batches):
        train_on(x, y)
        if number == 20:
            best = copy.deepcopy(model.state_dict())
    torch.save(best, os.devnull)
"""

from gradsleuth.facts.checkpoints import Saved, StatePart
from gradsleuth.facts.units import counted
from gradsleuth.rules.base import Component, Rule, Severity, on


class SnapshotSharesWeights(Rule):
    name = "checkpoint/snapshot-shares-weights"
    examines = "save of weights"
    if_absent = "the program does not save weights after it has trained"
    symptom_of = ("update/copy-shares-weights",)
    requires = (Component.CHECKPOINTS,)

    @on(Saved)
    def on_saved(self, save: Saved) -> None:
        self.examined(count=StatePart.WEIGHTS in save.parts)
        if save.shares_memory_since is not None and any(self.run.histories[p].moved for p in save.held):
            self.report(
                Severity.WARNING,
                "this state_dict() is not a copy, so the file gets later weights than those it was taken for",
                at=save.shares_memory_since.site,
                fix="take it with copy.deepcopy(model.state_dict()), or save it at once",
                related=[(save.site, "it is saved here")],
                parameters=save.held,
                details=[f"it shares the model's memory, so {counted(save.updates_since, 'later update')} changed it"],
                evidence={"updates_since": save.updates_since},
            )
