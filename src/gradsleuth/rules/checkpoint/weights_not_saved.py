"""Weights that have been trained are in no save.

The finding is a warning in three cases. The saves hold the model's frozen or initial weights, and none of its trained
ones. A checkpoint holds an optimizer's state, and not all the weights that the optimizer trains. Or an adapter is saved
without another layer that is trained with it, such as a new classifier. If a program saves only some whole layers, as
after pre-training, the finding is a note. A model that has an optimizer of its own and is never saved, such as a
discriminator, is not reported, and neither is a program that saves only its metrics.

A copy counts as saved: a clone, another dtype or device, an earlier snapshot, an average, merged weights or gathered
shards. All files that are written between two steps count as one checkpoint.

Bad:

    import os
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(x, y)
    torch.save({"model": model[0].state_dict(), "optimizer": optimizer.state_dict()}, os.devnull)

Good:

    import os
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(x, y)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, os.devnull)
"""

import math

from gradsleuth.analysis.loop.checkpoints import Checkpoint, SavesEnded
from gradsleuth.facts.checkpoints import Saved, StatePart, TensorsPickled
from gradsleuth.facts.units import counted
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, Parameter, Rule, Severity, Site, on

MIN_TENSORS = 2  # A single frozen tensor, such as a table of embeddings, is saved for its own sake.
PICKLED = "tensors are also written with pickle, which gradsleuth does not follow"


class WeightsNotSaved(Rule):
    name = "checkpoint/weights-not-saved"
    examines = "checkpoint"
    if_absent = "the program does not save weights after it has trained"
    symptom_of = ("model/unregistered-layer", "checkpoint/empty-save")
    requires = (Component.CHECKPOINTS,)

    def start(self) -> None:
        self._missing: BoundedDict[Site | None, list[Parameter]] = BoundedDict(list)
        """The parameters that the finding on each line is about."""
        self._part: tuple[Saved, list[Parameter]] | None = None
        """The latest save that holds only some of an optimizer's weights, and the weights that it lacks."""

    def why_passed(self) -> str | None:
        saves = self.run.checkpoints
        others = sum(parameter not in saves.held for parameter in saves.assumed)
        rest = f"; for {counted(others, 'trained tensor')}, other values of a fitting size were saved" * bool(others)
        return (evidence := super().why_passed()) and evidence + rest

    @on(TensorsPickled)
    def on_tensors_pickled(self, _: TensorsPickled) -> None:
        for site in self._missing:
            self.withdraw(site)
            self.decline(PICKLED)

    @on(Checkpoint)
    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        is_saved, histories = self.run.checkpoints.is_saved, self.run.histories
        for site in [site for site, parameters in self._missing.items() if all(map(is_saved, parameters))]:
            del self._missing[site]
            self.withdraw(site)
        saves = [save for save in checkpoint.saves if save.path is not None]
        trained = [p for p in checkpoint.saves[-1].trained if histories[p].moved and histories.has_had_gradient(p)]
        missing = [parameter for parameter in trained if not is_saved(parameter)]
        if holding := [save for save in saves if StatePart.WEIGHTS in save.parts]:
            self.examined()
            self._judge_part(saves, holding, missing)
        elif missing and not any(is_saved(parameter) for parameter in trained if len(parameter.shape) > 1):
            self._judge_none(saves, missing)

    def _judge_none(self, saves: list[Saved], missing: list[Parameter]) -> None:
        for save in saves:
            if len(save.initial.intersection(missing)) >= min(MIN_TENSORS, len(missing)):
                detail = "the tensors have the values that the weights had before the first step"
                fix = "save the model that the optimizer trains, or refresh the copy before saving it"
                self._warn(save, missing, "this saves the weights from before training", detail, fix)
            elif len(save.frozen) >= MIN_TENSORS:
                detail = f"it holds {wording.names(save.frozen)}, which training has not changed"
                fix = "save the layers that are trained, or the whole state_dict()"
                self._warn(save, missing, "this saves only frozen weights", detail, fix)

    def _judge_part(self, saves: list[Saved], holding: list[Saved], missing: list[Parameter]) -> None:
        save = max(reversed(holding), key=lambda each: len(each.held) + len(each.alike))
        # A single number may have been saved as a float.
        missing = [parameter for parameter in missing if math.prod(parameter.shape) > 1]
        optimizers = {optimizer for each in holding for p in each.held | each.alike for optimizer in p.optimizers}
        resumable = {optimizer for each in saves for optimizer in each.optimizers}
        together = [p for p in missing if not optimizers.isdisjoint(p.optimizers) or p in save.adapter_of]
        is_sharded = any(parameter.sharded for parameter in missing)  # Another rank may save these.
        beside = [p for p in together if p in save.adapter_of and (not p.optimizers or optimizers & {*p.optimizers})]
        # Values that the model does not have may be computed from the missing weights, as in prompt tuning.
        is_certain = bool(save.held) and not is_sharded
        if beside and is_certain:
            detail = "the file picks trained tensors from among the frozen ones, and leaves these out"
            fix = "save every parameter that requires a gradient; with PEFT, list the layer in modules_to_save"
            self._warn(save, beside, "this saves an adapter without all that is trained with it", detail, fix)
        elif (stepped := [p for p in missing if not resumable.isdisjoint(p.optimizers)]) and is_certain:
            detail = "a resumed run would apply the optimizer's state to newly initialised weights"
            fix = "add the state_dict() of every module that the optimizer trains to the checkpoint"
            self._warn(save, stepped, "this checkpoint has an optimizer's state without all its weights", detail, fix)
        else:
            self._part = (save, together) if together and not is_sharded else None

    def _warn(self, save: Saved, missing: list[Parameter], what: str, detail: str, fix: str) -> None:
        if self.run.checkpoints.has_pickled:
            self.decline(PICKLED)
        else:
            self._report(Severity.WARNING, save, missing, what, detail, fix)

    @on(SavesEnded)
    def on_saves_ended(self, _: SavesEnded) -> None:
        (save, lacking), saves = self._part or (None, []), self.run.checkpoints
        missing = [parameter for parameter in lacking if not saves.is_saved(parameter)]
        if save and missing and not (saves.has_pickled or self._missing):
            detail = "this is harmless if they are needed only for training, as a head for pre-training is"
            fix = "save the state_dict() of every module that is needed to use the model"
            self._report(Severity.NOTE, save, missing, "this saves a part of what the optimizer trains", detail, fix)

    def _report(self, level: Severity, save: Saved, missing: list[Parameter], what: str, why: str, fix: str) -> None:
        for site in [site for site, lost in self._missing.items() if site != save.site and lost == missing]:
            del self._missing[site]  # The latest save shows the fault as well as an earlier one does.
            self.withdraw(site)
        self._missing[save.site] = missing
        elements = sum(math.prod(parameter.shape) for parameter in missing)
        self.report(
            level,
            f"{what}: no save holds {wording.names(missing)}",
            at=save.site,
            fix=fix,
            related=[(missing[0].made_at, f"{missing[0].name} is made here")],
            parameters=missing,
            details=[why, f"{counted(elements, 'trained weight')} will be lost when the program ends"],
            evidence={"tensors": len(missing), "elements": elements},
        )
