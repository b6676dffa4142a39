"""A file that should hold the weights holds an empty dict.

A filter on the keys of `state_dict()` that matches nothing gives a valid file with no tensor in it. This often happens
to adapters, when the keys have been renamed or filtered once already. Loading the file with `strict=False` raises no
error, so the model is served untrained. An empty dict is reported if it is saved just after `state_dict()` is called
on a trained model, or if it is all that the program ever saves. Ranks other than 0 may save an empty dict.
The finding is a note if the empty dict is one entry of a file, and neither its key nor an optimizer's state beside it
shows that it is meant for the weights.

Bad:

    import os
    for x, y in batches:
        train_on(x, y)
    adapter = {key: value for key, value in model.state_dict().items() if "lora" in key}
    torch.save(adapter, os.devnull)

Good:

    import os
    for x, y in batches:
        train_on(x, y)
    adapter = {key: value for key, value in model.state_dict().items() if "weight" in key or "bias" in key}
    torch.save(adapter, os.devnull)
"""

import re

from gradsleuth.analysis.loop.checkpoints import Checkpoint, file_name
from gradsleuth.facts.checkpoints import Saved, StatePart
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.units import counted
from gradsleuth.rules.base import Component, Rule, Severity, on

_NAMES_WEIGHTS = re.compile(r"(?i)model|modul|state|weight|param|net|adapter|lora|peft|coder|head|ema|^sd$")


class EmptySave(Rule):
    name = "checkpoint/empty-save"
    examines = "saved file"
    if_absent = "the program saves nothing after it has trained"
    explains = ("model/weights-not-loaded",)
    requires = (Component.CHECKPOINTS,)

    def start(self) -> None:
        self._has_saved_more = False

    @on(Checkpoint)
    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        full = [each for each in checkpoint.saves if StatePart.WEIGHTS in each.parts or each.other_elements]
        used = {each.taken for each in full if each.taken}
        self._has_saved_more |= any(each.tensors for each in checkpoint.saves)
        is_all = self.run.ending is Ending.COMPLETED and not self._has_saved_more
        for save in (each for each in checkpoint.saves if each.path is not None and each.is_first_rank):
            self.examined()
            is_empty = save.has_empty_dict and not save.tensors and not self.run.checkpoints.has_pickled
            if is_empty and (save.taken not in used if save.taken else is_all and save.is_empty):
                self._report(save)

    def _report(self, save: Saved) -> None:
        taken_at = save.taken.site if save.taken and save.taken.site != save.site else None
        file, keys = file_name(save.path or ""), save.empty_entries
        is_certain = not keys or StatePart.OPTIMIZER in save.parts or any(map(_NAMES_WEIGHTS.search, keys))
        self.report(
            Severity.WARNING if is_certain else Severity.NOTE,
            f"the weights that are saved to {file} are an empty dict"
            if is_certain
            else f"{file} has an empty dict and no weights, although it is saved just after a state_dict() call",
            at=save.site,
            fix="check the filter on the keys against the names in the model's state_dict(), and filter only once",
            related=[(taken_at, "the model's state is taken here")],
            parameters=save.trained,
            details=[f"{counted(len(save.trained), 'parameter tensor')} were trained, and the file holds none of them"],
            evidence={"trained_tensors": len(save.trained), "saved_tensors": 0},
        )
