"""Choose which steps are measured and which are taped, within the cost that gradsleuth promises.

A run of measured steps starts at the beginning of training, whenever the loop does something new, when a rule asks for
one, and on a schedule whose intervals double.
"""

from __future__ import annotations

import math
import os
from collections import Counter

from gradsleuth._weak import WeakSet
from gradsleuth.capture.control.step_time import StepTime
from gradsleuth.capture.core.budget import Budget, Work
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.facts.base import on
from gradsleuth.facts.loop import Backward, Clip, LateLosses, OptimizerBuilt, SchedulerStep, Update, ZeroGrad
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.tape import Tape

OPENING_FACTOR = 0.6  # The first steps may use this part of the fixed seconds. The rest is for what is new later.
AUDIT_SECONDS = 0.04  # About what the kernel audit adds to a scheduled sample late in the run.
OPERATOR_SECONDS = 150e-6  # What taping adds to one operator. It is an estimate, since the two cannot be timed apart.

STEPS = 12  # Steps measured after anything new: the most that a rule needs, and two to spare.
SHORT_STEPS = 4  # Steps measured on schedule, and when only the order of the loop's calls is new.
GUARANTEED_STEPS = 10  # These first steps are measured whatever they cost, or a large model would get no findings.
GUARANTEED_UPDATES = 10  # An optimizer's first updates are measured beyond the budget. This is enough for every rule.
GUARANTEED_OPTIMIZERS = 4  # That holds for this many optimizers, since training may go in stages.
GUARANTEED_TAPES = 3  # These first tapes are made whatever they cost.
TAPES = 6  # Tapes for each line that calls backward, which is three each if two losses share the line.
HEAVY_TAPES, HEAVY_BYTES = 4, 64 << 20  # A step that allocates more gets fewer tapes, since every result is read.
LONG_TAPE = 5_000  # The backward pass after this many operators takes seconds to record, so that is done only once.
RECHECK_TAPES = 2  # Tapes in a later sample: one for each loss of an adversarial loop.
MAX_TAPES = 24  # Attempts in a row, while waiting for a line that seldom runs.
REPLAYS = 4  # Tapes of a new line that are kept for replay. A layer that starts at zero hides faults on the first.
MAX_REPLAYED_LINES = 4
MAX_MEASURED_STEPS = 400  # Steps measured in a row, while waiting for an optimizer that seldom steps.
FIRST_SCHEDULED = 32  # The step of the first scheduled sample.
MAX_INTERVAL = 2048  # Steps between two scheduled samples.
FREE_SAMPLING_STEPS = 600  # Until this step, a quick model's scheduled samples are paid from `Work.EARLY_RECHECKS`.
SPIKE = 20.0  # A loss that is this many times its running mean is a spike,
RELAPSE = 4.0  # and so is one of this many times that mean, if it is also higher than the first loss.
MAX_REMARKS = 3  # Unexamined parts of the training that the summary names.
MAX_REMEMBERED = 2048  # Distinct events. Once a program has shown this many, nothing more counts as new.
OPTIMIZERS_PER_LINE = 4  # A further optimizer from the same line counts as new only if it trains a new model.
MODEL_TAPES, MODEL_REPLAYS = 4, 2  # Tapes of a later model, as in a search, and those of them that are kept for replay.
LATER_MODELS_FACTOR = 0.45  # Later models are taped until this part of the fixed seconds is spent, which leaves some.


class SamplingPolicy:
    def __init__(self, settings: Settings, clock: StepClock, step_time: StepTime) -> None:
        self.skip_reason = ""
        """Why a step that was meant to have a tape has none."""
        self.metering = settings.profile
        """The meter of `gradsleuth memory` is using the interceptor, so tapes must wait."""
        self._clock, self._step_time = clock, step_time
        self._deep, self._deep_at, self._always = settings.deep, frozenset(settings.deep_at), "all" in settings.audit

        self._budget, self._fixed_factor = Budget(Work.SAMPLING), OPENING_FACTOR
        self._measuring = Budget(Work.FIRST_UPDATES)
        """This is charged for measuring alone, and `_budget` for both measuring and taping."""
        self._early_rechecks, self._rechecks = Budget(Work.EARLY_RECHECKS), Budget(Work.RECHECKS)
        self._logged_figures = Budget(Work.LOGGED_FIGURES)

        self._step = self._updates = self._steps_begun = self._measured = self._tapes = 0
        self._steps_wanted, self._steps_left = STEPS, MAX_MEASURED_STEPS
        self._updates_wanted: dict[Optimizer | None, int] = {}
        """The key None stands for whichever optimizer steps first."""
        self._guaranteed_updates, self._scheduled = GUARANTEED_UPDATES, FIRST_SCHEDULED
        self._tape_attempts, self._extra_tapes, self._heavy = MAX_TAPES, 1, False
        self._overflowed = False
        self._tapes_wanted: dict[Site | None, int] = {}
        self._replays_wanted: dict[Site | None, int] = {}

        self._seen: set[object] = set()
        self._optimizers: Counter[Site | None] = Counter()
        self._trained: WeakSet[Parameter] = WeakSet()
        self._models = self._models_missed = 0
        self._model_began = -1
        """The step on which the latest model was first updated."""
        self._lines_missed: dict[Site | None, int] = {}
        """The lines that call backward and have had no measured step, with the number of steps that each has run."""
        self._previous_call: object = None
        self._previous_update: object = None
        self._mean_losses: dict[Site | None, float] = {}
        self._first_losses: dict[Site | None, float] = {}
        clock.wake_ups.append(self._wake_up_step)

    def remarks(self) -> list[str]:
        """Say which parts of the training went unexamined because the budget was spent."""
        lines = [site for site, steps in self._lines_missed.items() if site is not None and steps >= STEPS]
        remarks = [f"the backward() at {os.path.basename(site.file)}:{site.line} was never measured" for site in lines]
        if self._models_missed:
            remarks.append(f"{self._models_missed:,} of {self._models:,} models were not recorded operator by operator")
        return [f"the time for checks ran out, so {' and '.join(remarks[-MAX_REMARKS:])}"] if remarks else []

    def wants_measurement(self) -> bool:
        """Return whether to measure the step that is beginning. Call this once for each step."""
        self._steps_begun += 1
        if self._always or self._step + 1 in self._deep_at or self._step in self._deep_at:
            return True
        if not (self._steps_wanted or self._updates_wanted):
            return False
        self._steps_wanted, self._steps_left = max(self._steps_wanted - 1, 0), self._steps_left - 1
        if self._steps_left < 0 or not (self._is_guaranteed() or self._budget.has_room(self._fixed_factor)):
            self._steps_wanted, self._updates_wanted, self._tape_attempts = 0, {}, 0
            return False
        self._measured += 1
        return True

    def wants_tape(self) -> bool:
        if self.metering:
            return False
        if self._is_tape_requested():
            return True
        if not (self._deep and self._tape_attempts > 0 and (self._extra_tapes or self._tapes_wanted)):
            return False
        # Tapes take at most half of the fixed seconds, so that measuring can go on after them.
        guaranteed = self._tapes < GUARANTEED_TAPES and not self.skip_reason
        return guaranteed or self._budget.has_room(self._fixed_factor / 2)

    def wants_backward_operators(self, operators: int) -> bool:
        """Return whether a tape that has this many operators is to go on through the backward pass."""
        return operators < LONG_TAPE or not self._tapes or self._is_tape_requested()

    def wants_first_step(self, optimizer: Optimizer) -> bool:
        """Return whether the next step is to have a tape, because this optimizer has been built for a new model."""
        wanted = self._is_for_new_model(optimizer) and self._budget.has_room(LATER_MODELS_FACTOR)
        if wanted:
            self.measure_more(deep=True)
        return wanted

    def allows_tapes(self) -> bool:
        return self._deep and not self.metering

    def wants_replay(self) -> bool:
        """Return whether the forward pass on the open tape should be kept for replay."""
        return not self._replays_wanted or any(self._replays_wanted.values())

    def allows_update_audit(self) -> bool:
        """Return whether the kernel audit may see a late step of an optimizer, and charge for it if so."""
        return self._is_early() or self._rechecks.try_charge(self._step_time.tape_seconds + AUDIT_SECONDS)

    def charge_measurement(self, seconds: float) -> None:
        self._budget.charge(seconds)
        self._measuring.charge(seconds)

    def charge_tape(self, operators: int, allocated: int, skip_reason: str, *, overflowed: bool) -> None:
        """Account for a tape that has closed. `skip_reason` says why it cannot be used, if it cannot."""
        self._budget.charge(operators * OPERATOR_SECONDS)
        self._heavy = allocated > HEAVY_BYTES
        self._tape_attempts -= 1
        self._overflowed |= overflowed
        self.skip_reason = skip_reason or self.skip_reason

    def measure_more(self, *, deep: bool, steps: int = SHORT_STEPS) -> None:
        """Measure the next steps, and tape some of them if `deep`, as far as the budget allows."""
        self._clock.fast_until = 0
        if self._steps_begun > GUARANTEED_STEPS and not (self._steps_wanted or self._updates_wanted):
            self._fixed_factor = 1.0
        self._steps_wanted, self._steps_left = max(self._steps_wanted, steps), MAX_MEASURED_STEPS
        if deep:
            self.tape_more(RECHECK_TAPES)

    def tape_more(self, tapes: int) -> None:
        self._extra_tapes, self._tape_attempts = max(self._extra_tapes, tapes), max(self._tape_attempts, tapes)

    def measure_next_update(self) -> None:
        """Measure up to the next update for a callback's figures, if that is cheap enough."""
        cost = self._step / max(self._updates, 1) * self._seconds_per_measurement()
        if not self._updates_wanted and self._logged_figures.try_charge(cost):
            self.measure_more(deep=False, steps=0)
            self._updates_wanted[None] = 1

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        if self._overflowed and not self._step:
            # A tape that overflowed before the first step saw a warm-up, such as the filling of a replay buffer.
            self.skip_reason, self._budget.spent = "", self._measuring.spent
        self._step, kind = fact.step, (fact.site, fact.modes, fact.layout)
        if kind not in self._seen and self._is_new(kind):
            self._tapes_wanted[fact.site], self._tape_attempts = TAPES, MAX_TAPES
            self.measure_more(deep=False, steps=STEPS)
            if self._is_new((fact.site, "line")):
                self._lines_missed[fact.site] = 0
        if self._lines_missed and fact.site in self._lines_missed:
            self._lines_missed[fact.site] += 1
        if fact.loss is not None:
            self._check_loss(fact.site, abs(fact.loss))
        if fact.step >= self._scheduled:
            self._scheduled += min(fact.step, MAX_INTERVAL)
            self._recheck()

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self._lines_missed.pop(fact.site, None)

    @on(Update)
    def on_update(self, fact: Update) -> None:
        self._updates += 1
        optimizer, wanted = fact.optimizer, self._updates_wanted
        if wanted:
            wanted.pop(None, None)
            if optimizer in wanted:
                wanted[optimizer] -= 1
                if not wanted[optimizer]:
                    del wanted[optimizer]
        kind = (optimizer.built_at, fact.trainable, fact.with_gradient)
        if optimizer.updates > 1 and kind == self._previous_update:
            return
        self._previous_update = kind
        is_new = self._is_new((optimizer.built_at, fact.trainable, fact.with_gradient == fact.trainable))
        if optimizer.updates == 1:
            self._optimizers[optimizer.built_at] += 1
            if self._optimizers.total() <= GUARANTEED_OPTIMIZERS:
                self._guaranteed_updates = self._updates - 1 + GUARANTEED_UPDATES
            is_new |= self._optimizers[optimizer.built_at] <= OPTIMIZERS_PER_LINE
            is_new |= self._examine_new_model(optimizer)
            for replaced in [each for each in wanted if each is not None and each.built_at == optimizer.built_at]:
                del wanted[replaced]
        if is_new:
            self.measure_more(deep=True, steps=STEPS)
            wanted[optimizer] = STEPS
        elif self._is_new((optimizer.built_at, fact.with_gradient)):
            self.measure_more(deep=False)

    @on(Backward, Update, ZeroGrad, Clip, SchedulerStep)
    def on_loop_call(self, fact: Backward | Update | ZeroGrad | Clip | SchedulerStep) -> None:
        """Measure when a call is new, or comes after another call than it has before."""
        call = (type(fact), fact.site)
        order, self._previous_call = (self._previous_call, call), call
        if order not in self._seen and self._is_new(order):
            self.measure_more(deep=False, steps=STEPS if self._is_new(call) else SHORT_STEPS)

    @on(OptimizerBuilt)
    def on_optimizer_built(self, _: OptimizerBuilt) -> None:
        if not self._updates:
            self._updates_wanted[None] = 1

    @on(LateLosses)
    def on_late_losses(self, fact: LateLosses) -> None:
        for each in fact.losses:
            self._check_loss(each.site, abs(each.loss))

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        site, replays = tape.site, self._replays_wanted
        self._tapes, self._step_time.taped = self._tapes + 1, True
        if len(replays) < MAX_REPLAYED_LINES or site in replays:
            replays.setdefault(site, REPLAYS)
            self._replays_wanted = {line: max(left - 1, 0) for line, left in replays.items()}
        self._extra_tapes = max(self._extra_tapes - 1, 0)
        if site in self._tapes_wanted:
            self._tapes_wanted[site] -= 1
            if self._tapes_wanted[site] <= (TAPES - HEAVY_TAPES) * self._heavy:
                del self._tapes_wanted[site]

    def _is_tape_requested(self) -> bool:
        return self._always or self._step + 1 in self._deep_at

    def _is_for_new_model(self, optimizer: Optimizer) -> bool:
        return not any(parameter in self._trained for parameter in optimizer.parameters)

    def _examine_new_model(self, optimizer: Optimizer) -> bool:
        """Ask for tapes if the optimizer is the first to train its parameters, and return whether it is to get them."""
        is_new = self._is_for_new_model(optimizer)
        self._trained.update(optimizer.parameters)
        if not is_new or self._model_began == self._step:  # Several optimizers that begin together share one model.
            return False
        self._models, self._model_began = self._models + 1, self._step
        if self._models > 1 and not self._budget.has_room(LATER_MODELS_FACTOR):
            self._models_missed += self._deep and self._tapes >= GUARANTEED_TAPES
            return False
        if self._models > 1:
            self.tape_more(MODEL_TAPES)
            self._replays_wanted = {line: max(left, MODEL_REPLAYS) for line, left in self._replays_wanted.items()}
        return True

    def _wake_up_step(self) -> float:
        if self._always or self._steps_wanted or self._updates_wanted:
            return 0
        return min([self._scheduled, *(step - 1 for step in self._deep_at if step >= self._step)])

    def _recheck(self) -> None:
        """Take a scheduled sample if it is affordable. Its cost is estimated from the samples so far."""
        late = not self._is_early()
        taping = (self._budget.spent - self._measuring.spent) / max(self._tapes, 1)
        taping = max(taping, self._step_time.tape_seconds * late)
        cost = RECHECK_TAPES * taping + SHORT_STEPS * self._seconds_per_measurement() + AUDIT_SECONDS * late
        if (self._rechecks if late else self._early_rechecks).try_charge(cost):
            self.measure_more(deep=True)

    def _seconds_per_measurement(self) -> float:
        return self._measuring.spent / max(self._measured, 1)

    def _is_early(self) -> bool:
        return self._step < FREE_SAMPLING_STEPS and not self._step_time.is_slow

    def _check_loss(self, site: Site | None, loss: float) -> None:
        """Measure after a loss that is not finite, and after a spike of a size that has not been seen before."""
        mean = self._mean_losses.get(site, loss)
        if not math.isfinite(loss):
            if self._is_new((site, "not finite")):
                self.measure_more(deep=True)
            return
        is_spike = loss > RELAPSE * mean > 0 and (loss > SPIKE * mean or loss > self._first_losses[site])
        if is_spike and self._is_new((site, "spike", math.frexp(loss)[1] // 4)):
            self.measure_more(deep=False, steps=STEPS)
        if site in self._mean_losses or len(self._mean_losses) < MAX_REMEMBERED:
            self._first_losses.setdefault(site, loss)
            self._mean_losses[site] = 0.95 * mean + 0.05 * loss

    def _is_new(self, event: object) -> bool:
        if event in self._seen or len(self._seen) >= MAX_REMEMBERED:
            return False
        self._seen.add(event)
        return True

    def _is_guaranteed(self) -> bool:
        """Most rules wait for updates, and gradient accumulation or a closure puts many steps into each update."""
        awaits_updates = self._updates < self._guaranteed_updates and self._measuring.has_room()
        return self._steps_begun <= GUARANTEED_STEPS or awaits_updates
