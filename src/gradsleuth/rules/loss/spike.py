"""The loss jumps or turns upward, and neither the learning rate nor particular batches are the cause.

This is a note. It says what changed just before: loaded weights, the train or eval mode, the dataloader, unfrozen
layers, the optimizer's state, the epoch, one layer's gradients or updates, or the loss scale. Any of these may be
meant, as in a curriculum. If nothing changed, it says what has been ruled out. A loss that keeps jumping for the same
reason, or that is not meant to fall, as in adversarial training, is not reported.

Bad:

    start = copy.deepcopy(model.state_dict())
    for step, (x, y) in enumerate(batches * 5):
        if step == 160:
            model.load_state_dict(start)
        train_on(x, y)

Good:

    for x, y in batches * 5:
        train_on(x, y)
"""

from collections import Counter

from gradsleuth.analysis.loop.spikes import Cause, Spike
from gradsleuth.rules import spike_rule, wording
from gradsleuth.rules.base import Severity
from gradsleuth.rules.spike_rule import HABIT, SpikeFinding, SpikeRule

EARLY = 64  # Until this step, a loss may wander for no particular reason.

_FIXES = {
    Cause.LOAD: "check that these are the weights from which the training is meant to go on",
    Cause.MODE: "call model.train() before training, and after every evaluation",
    Cause.LOADER: "if this is no new stage or task, check that both datasets are prepared and labelled alike",
    Cause.UNFROZEN: "give the unfrozen layers a lower learning rate, or warm it up",
    Cause.STATE: "keep or restore the optimizer's own state, or warm the learning rate up again",
    Cause.EPOCH: "shuffle the data, and check what the program changes between epochs",
    Cause.LAYER: "clip the gradients, and check this layer's inputs, its learning rate and the optimizer's eps",
    Cause.SCALE: "lower the GradScaler's growth_factor, or train in bfloat16",
    Cause.UNKNOWN: "if the data or the loss is not meant to change here, lower the learning rate or clip the gradients",
}


class LossSpike(SpikeRule):
    name = "loss/spike"
    causes = tuple(_FIXES)
    last_resort = True

    def judge(self, spikes: list[Spike]) -> list[SpikeFinding]:
        spikes = [each for each in spikes if spike_rule.lasts(each.rise) and spike_rule.is_minimised(each.rise)]
        # A NaN out of the blue is for the rules that find its origin.
        spikes = [each for each in spikes if each.rise.peak > each.rise.usual.limit and not each.rise.in_aftermath]
        spikes = [each for each in spikes if each.cause is not Cause.UNKNOWN or each.rise.began.step > EARLY]
        counts = Counter(each.cause for each in spikes)
        return [_finding(each) for each in spikes if counts[each.cause] < HABIT or each.rise.recovered_on is None]


def _finding(spike: Spike) -> SpikeFinding:
    change, standout = next((each for each in spike.changes if each.cause is spike.cause), None), spike.standout
    rise = spike_rule.rise_in_words(spike.rise, with_step=change is None or change.step != spike.rise.began.step)
    growth = []
    if standout is not None:
        growth.append(
            f"the {standout.what} of {standout.parameter.name} has grown {standout.growth:,.0f} times, "
            f"and that of a typical parameter {wording.figure(standout.typical)} times"
        )
    if change is not None:
        message, site, details = f"{change.words} on step {change.step:,}, and {rise}", change.site, growth
    elif standout is not None:
        message, site = f"{rise}, with the {standout.what} of {standout.parameter.name}", standout.parameter.made_at
        details = [*growth, _ruled_out(spike)]
    else:
        message, site, details = f"{rise}, and no cause was found", None, [_ruled_out(spike)]
    places = [(site, "")]
    if spike.cause is Cause.UNKNOWN and spike.is_sudden:
        batch = next(iter(spike.bad_batches), None)
        details.append("it jumps within one step, as it does when the data or the formula of the loss changes")
        if batch is not None and batch.indices:
            details.append(f"that step's batch begins with sample {batch.indices[0]} of the dataset")
            places += [(spike.rise.site, ""), (batch.epoch.loader.built_at, "the dataloader is built here")]
    return SpikeFinding(spike, Severity.NOTE, message, _FIXES[spike.cause], places, details)


def _ruled_out(spike: Spike) -> str:
    causes = ["a rise of the learning rate", "a change of mode", "a loaded checkpoint", "a lost optimizer state"]
    causes += ["a new epoch or dataloader"] * bool(spike.batches)
    causes += ["a few bad batches"] * (not spike.is_sudden)
    causes += ["any one layer's gradients"] * (spike.compared_layers and spike.standout is None)
    return f"ruled out: {', '.join(causes[:-1])} and {causes[-1]}"
