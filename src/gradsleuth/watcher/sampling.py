"""Choose which steps are measured and which are taped, within the cost that gradsleuth promises."""

from __future__ import annotations

import math
from collections import Counter

from gradsleuth.capture.core import clock
from gradsleuth.facts.base import Fact
from gradsleuth.facts.batches import TrainingBatch
from gradsleuth.facts.loop import Backward, Clip, LateLosses, OptimizerBuilt, SchedulerStep, Update, ZeroGrad
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.subjects import Optimizer, Site
from gradsleuth.watcher.call_tracing import CallTracingPolicy
from gradsleuth.watcher.step_time import StepTime

OPENING_SECONDS = 1.5  # For the first steps.
FIXED_SECONDS = 2.5  # For those, and for all that is new or suspicious later.
SCHEDULE_SECONDS = 0.15  # Lets a short run of a quick model be looked at again.
SHARE = 0.008  # Of the run's time, on top of the fixed seconds.
GLANCE_SHARE = 0.003  # Of the run's time, for the figures that a callback logs.
AUDIT_SECONDS = 0.04  # About what the audit adds to a late look.
OPERATOR_SECONDS = 150e-6  # What taping adds to one operator, which cannot be timed apart from it.

STEPS = 12  # Measured of anything new: the most that a rule needs, and two to spare.
SHORT_STEPS = 4  # Measured when only the order of calls is new, and on schedule.
GUARANTEED_STEPS = 10  # Measured whatever they cost, or a large model would get no verdict.
GUARANTEED_UPDATES = 10  # Enough for every rule.
GUARANTEED_OPTIMIZERS = 4  # Each of which is owed those from its first step, as when training goes in stages.
GUARANTEED_SHARE = 0.25  # Of the time so far, until those first updates have been measured.
GUARANTEED_TAPES = 3  # Taped whatever they cost.
TAPES = 6  # For each line that calls backward: three each, if two losses share it.
HEAVY_TAPES, HEAVY_BYTES = 4, 64 << 20  # In place of those, if a step's results are larger, for each is read.
LOOK_TAPES = 2  # For a second look: one for each loss of an adversarial loop.
MAX_TAPES = 24  # In one stretch, while waiting for a line that seldom runs.
PROGRAMS = 4  # Tapes kept for replay after a line first calls backward. A layer that starts at zero hides the first.
MAX_REPLAYED = 4  # Such lines.
LONGEST_STRETCH = 400  # Steps, while waiting for an optimizer that seldom steps.
FIRST_SCHEDULED = 32  # The step from which the schedule doubles.
YOUNG_STEPS = 600  # Up to which a quick model is given looks that it has not earned.
LONGEST_INTERVAL = 2048
SPIKE = 20.0  # Times the running mean of the loss.
MAX_NOVELTIES = 2048  # Remembered. A program with more is not new each time.
OPTIMIZERS_PER_LINE = 4  # After which one more from the same line is nothing new.

_ORDERED = (ZeroGrad, Clip, SchedulerStep)


class SamplingPolicy:
    def __init__(self, settings: Settings) -> None:
        self.skip_reason = ""
        """Why a step that was meant to be deep was not."""
        self._pace = StepTime()
        self.following = CallTracingPolicy(self._pace)
        self.metering = settings.profile
        """The meter of `gradsleuth memory` has the interceptor, so tapes must wait."""
        self._programs: dict[Site | None, int] = {}
        """How many more tapes of each line that calls backward are to be kept for replay."""
        self._deep, self._deep_at = settings.deep, frozenset(settings.deep_at)
        self._always = "all" in settings.audit
        self._age = clock.Age()
        self._spent = self._taping = self._given = self._on_schedule = self._on_glances = 0.0
        self._step = self._updates = self._ticks = self._measured = self._tapes = 0
        self._steps_wanted, self._patience = STEPS, LONGEST_STRETCH
        self._updates_wanted: dict[Optimizer | None, int] = {}
        """None stands for whichever optimizer steps first."""
        self._tape_attempts = MAX_TAPES
        self._tapes_wanted: dict[Site | None, int] = {}
        self._extra_tapes, self._heavy, self._owed_updates = 1, False, GUARANTEED_UPDATES
        self._allowance = OPENING_SECONDS
        self._scheduled = FIRST_SCHEDULED
        self._seen: set[object] = set()
        self._optimizers: Counter[Site | None] = Counter()
        self._previous: object = None
        self._latest_update: object = None
        self._losses: dict[Site | None, float] = {}

    def wants_measurement(self) -> bool:
        self._ticks += 1
        if self._always or self._step + 1 in self._deep_at or self._step in self._deep_at:
            return True
        if not (self._steps_wanted or self._updates_wanted):
            return False
        self._steps_wanted, self._patience = max(self._steps_wanted - 1, 0), self._patience - 1
        if self._patience < 0 or not (self._is_owed() or self._can_afford()):
            self._steps_wanted, self._updates_wanted, self._tape_attempts = 0, {}, 0
            return False
        self._measured += 1
        return True

    def wants_tape(self) -> bool:
        if self.metering:
            return False
        if self._always or self._step + 1 in self._deep_at:
            return True
        if not (self._deep and self._tape_attempts > 0 and (self._extra_tapes or self._tapes_wanted)):
            return False
        # Tapes take at most half of the allowance, so that measuring can go on after them.
        return (self._tapes < GUARANTEED_TAPES and not self.skip_reason) or self._can_afford(share=0.5)

    def allows_tapes(self) -> bool:
        return self._deep and not self.metering

    def wants_program(self) -> bool:
        return not self._programs or any(self._programs.values())

    def measured(self, seconds: float) -> None:
        self._spent += seconds

    def taped(self, operators: int, allocated: int, skip_reason: str) -> None:
        self._spent += operators * OPERATOR_SECONDS
        self._taping += operators * OPERATOR_SECONDS
        self._heavy = allocated > HEAVY_BYTES
        self._tape_attempts -= 1
        self.skip_reason = skip_reason or self.skip_reason

    def note_tape(self, site: Site | None) -> None:
        self._tapes, self._pace.taped = self._tapes + 1, True
        if len(self._programs) < MAX_REPLAYED or site in self._programs:
            self._programs[site] = self._programs.get(site, PROGRAMS) - 1
            self._programs = {each: max(left - (each != site), 0) for each, left in self._programs.items()}
        self._extra_tapes = max(self._extra_tapes - 1, 0)
        if site in self._tapes_wanted:
            self._tapes_wanted[site] -= 1
            if self._tapes_wanted[site] <= (TAPES - HEAVY_TAPES) * self._heavy:
                del self._tapes_wanted[site]

    def keep_looking(self, *, deep: bool, steps: int = SHORT_STEPS) -> None:
        if self._ticks > GUARANTEED_STEPS and not (self._steps_wanted or self._updates_wanted):
            self._allowance = FIXED_SECONDS
        self._steps_wanted, self._patience = max(self._steps_wanted, steps), LONGEST_STRETCH
        if deep:
            self._extra_tapes = max(self._extra_tapes, LOOK_TAPES)
            self._tape_attempts = max(self._tape_attempts, LOOK_TAPES)

    def glance(self) -> None:
        """Measure up to the next update, if that is cheap enough."""
        steps = self._step / max(self._updates, 1)
        cost = steps * (self._spent - self._taping) / max(self._measured, 1)
        affordable = self._on_glances + cost <= SCHEDULE_SECONDS + GLANCE_SHARE * self._age()
        if affordable and not self._updates_wanted:
            self._on_glances += cost
            self.keep_looking(deep=False, steps=0)
            self._updates_wanted[None] = 1

    def tape_once(self) -> None:
        self._extra_tapes, self._tape_attempts = max(self._extra_tapes, 1), max(self._tape_attempts, 1)

    def next_step(self) -> float:
        """The first step at whose end, or after which, it may want more than the order of calls."""
        if self._always or self._steps_wanted or self._updates_wanted:
            return 0
        return min([self._scheduled, *(step - 1 for step in self._deep_at if step >= self._step)])

    def hear(self, fact: Fact) -> bool:
        """Returns whether it is content with ordinary steps. This runs on every call of the loop, so it is terse."""
        if type(fact) is Backward:
            self._passed(fact)
        elif type(fact) is Update:
            self._updated(fact)
        elif not isinstance(fact, _ORDERED):
            if type(fact) is OptimizerBuilt and not self._updates:
                self._updates_wanted[None] = 1
            elif type(fact) is TrainingBatch:
                self.following.learnt(fact)
            elif type(fact) is LateLosses:
                for each in fact.losses:
                    self._follow_loss(each.site, abs(each.loss))
            return True
        event = (type(fact), fact.site)
        order, self._previous = (self._previous, event), event
        if order not in self._seen and self._is_new(order):
            self.keep_looking(deep=False, steps=SHORT_STEPS if not self._is_new(event) else STEPS)
        return not (self._steps_wanted or self._updates_wanted)

    def _passed(self, fact: Backward) -> None:
        if self.skip_reason and not self._step:
            # What overflowed before the first pass was a warm-up, such as filling a replay buffer, and no step.
            self.skip_reason, self._spent, self._taping = "", self._spent - self._taping, 0.0
        self._step, kind = fact.step, (fact.site, fact.modes, fact.layout)
        self.following.on_device = fact.on_device
        if kind not in self._seen and self._is_new(kind):
            self._tapes_wanted[fact.site], self._tape_attempts = TAPES, MAX_TAPES
            self.keep_looking(deep=False, steps=STEPS)
        if fact.loss is not None:
            self._follow_loss(fact.site, abs(fact.loss))
        if fact.step >= self._scheduled:
            self._scheduled += min(fact.step, LONGEST_INTERVAL)
            self._look_on_schedule()

    def grants_window(self) -> bool:
        """For the audit to see a late step of an optimizer."""
        return self._is_young() or self._pay_on_schedule(self._pace.tape_seconds + AUDIT_SECONDS)

    def _look_on_schedule(self) -> None:
        """What it would cost is judged from the looks so far."""
        tape = max(self._taping / max(self._tapes, 1), self._pace.tape_seconds * (not self._is_young()))
        measuring = (self._spent - self._taping) / max(self._measured, 1)
        if self._pay_on_schedule(LOOK_TAPES * tape + SHORT_STEPS * measuring + AUDIT_SECONDS * (not self._is_young())):
            self.keep_looking(deep=True)

    def _pay_on_schedule(self, cost: float) -> bool:
        if self._is_young() and self._given + cost <= SCHEDULE_SECONDS + SHARE * self._age():
            self._given += cost
            return True
        affordable = not self._is_young() and self._on_schedule + cost <= SHARE * self._age()
        self._on_schedule += cost * affordable
        return affordable

    def _is_young(self) -> bool:
        return self._step < YOUNG_STEPS and not self._pace.is_slow

    def _follow_loss(self, site: Site | None, loss: float) -> None:
        mean = self._losses.get(site, loss)
        if not math.isfinite(loss):
            if self._is_new((site, "not finite")):
                self.keep_looking(deep=True)
            return
        if loss > SPIKE * mean > 0 and self._is_new((site, "spike", math.frexp(loss)[1] // 4)):
            self.keep_looking(deep=False, steps=STEPS)
        if site in self._losses or len(self._losses) < MAX_NOVELTIES:
            self._losses[site] = 0.95 * mean + 0.05 * loss

    def _updated(self, fact: Update) -> None:
        self._updates += 1
        optimizer, wanted = fact.optimizer, self._updates_wanted
        if wanted:
            wanted.pop(None, None)
            if optimizer in wanted:
                wanted[optimizer] -= 1
                if not wanted[optimizer]:
                    del wanted[optimizer]
        kind = (optimizer.built_at, fact.trainable, fact.with_gradient)
        if optimizer.updates > 1 and kind == self._latest_update:
            return
        self._latest_update = kind
        is_new = self._is_new((optimizer.built_at, fact.trainable, fact.with_gradient == fact.trainable))
        if optimizer.updates == 1:
            self._optimizers[optimizer.built_at] += 1
            if self._optimizers.total() <= GUARANTEED_OPTIMIZERS:
                self._owed_updates = self._updates - 1 + GUARANTEED_UPDATES
            is_new |= self._optimizers[optimizer.built_at] <= OPTIMIZERS_PER_LINE
            for other in [o for o in wanted if o is not None and o.built_at == optimizer.built_at]:
                del wanted[other]
        if is_new:
            self.keep_looking(deep=True, steps=STEPS)
            wanted[optimizer] = STEPS
        elif self._is_new((optimizer.built_at, fact.with_gradient)):
            self.keep_looking(deep=False)

    def _is_new(self, key: object) -> bool:
        if key in self._seen or len(self._seen) >= MAX_NOVELTIES:
            return False
        self._seen.add(key)
        return True

    def _is_owed(self) -> bool:
        """Accumulation and closures put many steps into each update, and most rules wait for updates."""
        cheap = self._spent - self._taping < GUARANTEED_SHARE * self._age()
        return self._ticks <= GUARANTEED_STEPS or (self._updates < self._owed_updates and cheap)

    def _can_afford(self, share: float = 1.0) -> bool:
        return self._spent < share * self._allowance + SHARE * self._age()
