"""The average of the weights that a run ends with is still mostly its initial weights.

After n updates with a decay of d, an average still holds the share d ** n of the weights that it started from. With
0.9999 that is 90% after 1,000 updates. The loss falls as usual, because it is computed with the trained weights, while
the saved or evaluated average has hardly learned anything.

Only a save or an evaluation after the last update of a completed run is judged, since every average begins this way.
The finding is a note for a teacher or target network, unless it is saved and the trained weights are not.

Bad:

    import os
    average = copy.deepcopy(model).requires_grad_(False)
    for x, y in batches:
        train_on(x, y)
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.lerp_(fast.detach(), 0.001)
    torch.save(average.state_dict(), os.devnull)

Good:

    import os
    average = copy.deepcopy(model).requires_grad_(False)
    for number, (x, y) in enumerate(batches):
        train_on(x, y)
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.lerp_(fast.detach(), max(0.001, 9 / (10 + number)))
    torch.save(average.state_dict(), os.devnull)
"""

import statistics
from collections import defaultdict
from typing import NamedTuple

from gradsleuth.facts.checkpoints import CopyEvaluated, Saved, StatePart
from gradsleuth.facts.loop import End, Ending
from gradsleuth.facts.subjects import ParameterOrigin
from gradsleuth.facts.units import counted
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Component, Parameter, Rule, Severity, Site, on

MAX_PROGRESS = 1 / 3  # Below this share of the trained weights' distance, the initial weights make up most of it.
PRETRAINED_PROGRESS = 0.1  # An average of fine-tuned weights stays nearer, since it also cancels their noise.
SNAPSHOT_PROGRESS = 0.03  # A copy that was not seen to be averaged may be an early snapshot, which gets this far.
LAST_SHARE = 0.02  # A periodic save in this last share of the updates is as good as one after the last update.


class _Use(NamedTuple):
    site: Site | None
    what: str
    updates: int
    progress: dict[Parameter, float]
    has_trained_weights: bool


class UntrainedAverage(Rule):
    name = "checkpoint/untrained-average"
    examines = "final copy of the weights"
    if_absent = "the run does not end by saving or evaluating an average of the weights"
    requires = (Component.CHECKPOINTS,)

    def start(self) -> None:
        self._uses: BoundedDict[Site | None, _Use | None] = BoundedDict(lambda: None, MAX_MODELS)

    @on(Saved)
    def on_saved(self, save: Saved) -> None:
        if save.path is not None and StatePart.WEIGHTS in save.parts:
            earlier = self._uses[save.site]  # One line may save several models in turn.
            held = bool(save.held or (earlier and earlier.updates == self.run.updates and earlier.has_trained_weights))
            self._uses[save.site] = _Use(save.site, "is saved", self.run.updates, save.progress, held)

    @on(CopyEvaluated)
    def on_copy_evaluated(self, fact: CopyEvaluated) -> None:
        self._uses[fact.site] = _Use(fact.site, "is evaluated", self.run.updates, fact.progress, False)

    @on(End)
    def on_end(self, fact: End) -> None:
        if fact.ending is not Ending.COMPLETED:
            return
        last = [use for use in self._uses.values() if use and use.updates >= (1 - LAST_SHARE) * self.run.updates]
        saves = [use for use in last if use.what == "is saved"]
        for use in sorted(last, key=lambda use: use.what != "is saved"):
            if self._judge(use, is_result=use in saves and not any(each.has_trained_weights for each in saves)):
                return

    def _judge(self, use: _Use, *, is_result: bool) -> bool:
        """Return whether the use is reported. Each model is judged by the median over its parameters."""
        models: dict[int | None, list[Parameter]] = defaultdict(list)
        for parameter in use.progress:
            models[parameter.model].append(parameter)
        averaging = self.run.checkpoints.averaging
        for parameters in models.values():
            self.examined()
            progress = statistics.median(use.progress[parameter] for parameter in parameters)
            is_pretrained = any(parameter.origin is ParameterOrigin.LOADED for parameter in parameters)
            limit = SNAPSHOT_PROGRESS if averaging is None else PRETRAINED_PROGRESS if is_pretrained else MAX_PROGRESS
            if progress < limit:
                self._report(use, parameters, progress, is_result=is_result)
                return True
        return False

    def _report(self, use: _Use, parameters: list[Parameter], progress: float, *, is_result: bool) -> None:
        averaging = self.run.checkpoints.averaging
        is_teacher = averaging is not None and averaging.feeds_loss and not is_result
        updates = max((optimizer.updates for p in parameters for optimizer in p.optimizers), default=self.run.updates)
        self.report(
            Severity.NOTE if is_teacher else Severity.WARNING,
            f"the {'average' if averaging else 'copy'} of the weights that {use.what} here is still mostly the initial "
            "weights",
            at=use.site,
            fix="unless it is only a target for training, " * is_teacher
            + "warm the decay up, as in min(decay, (1 + step) / (10 + step)), and update the average on every step",
            related=[(averaging and averaging.site, "the average is updated here")],
            parameters=parameters,
            details=[
                f"after {counted(updates, 'update')}, it has moved {progress:.1%} as far from the initial weights as "
                "the trained weights have"
            ],
            evidence={"progress": progress, "updates": updates},
        )
