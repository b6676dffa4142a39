"""Keep one account of what a run has saved, and of what it restored before it began to train."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePath

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.analysis.graph import averaging
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.schedules import Schedules
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.checkpoints import (
    FirstUpdateAfterLoad,
    Loaded,
    Saved,
    ScalerRestored,
    StatePart,
    TensorsPickled,
)
from gradsleuth.facts.loop import Backward, End, Ending, StateLoaded, Update, WeightsLoaded
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.units import counted

MAX_FILES = 256  # At most this many saves between two steps are kept. A sharded model has a few dozen.
MAX_RESUMES = 8  # At most this many optimizers' starts are described.
PACKING = 8  # Quantisation packs up to this many weights into one element.


@dataclass(slots=True)
class Checkpoint(Fact):
    """The saves between two backward passes. It is derived when the next pass, or the program, has ended."""

    saves: list[Saved]


@dataclass(slots=True)
class SavesEnded(Fact):
    """Derived after the last `Checkpoint` of a program that has run to its end."""


@dataclass(eq=False)
class Resume(Fact):
    """How an optimizer's training began, after its weights or its state were loaded from a file."""

    optimizer: Optimizer
    file: Loaded
    files: list[Loaded]
    restored: dict[StatePart, bool]
    """Whether each part that the program has was restored. A part is left out if that is not known."""
    sites: dict[StatePart, Site | None] = field(default_factory=dict)
    """The line that loads each part, or else the line that builds it."""

    def parts(self, *, restored: bool) -> list[StatePart]:
        return [part for part in StatePart if self.restored.get(part) is restored]

    def describe(self) -> str:
        words = f"restored the {listed(self.parts(restored=True))} from {file_name(self.file.path)}"
        return f"{words}, and started the {listed(fresh)} afresh" if (fresh := self.parts(restored=False)) else words


class Checkpoints:
    def __init__(self, schedules: Schedules) -> None:
        self.held: WeakSet[Parameter] = WeakSet()
        """The trained parameters whose memory or values some save has held."""
        self.assumed: WeakSet[Parameter] = WeakSet()
        """Those for which a save has held other tensors that are large enough, such as an average or merged weights."""
        self.has_pickled = False
        self.averaging: averaging.Averaging | None = None
        self.resumes: list[Resume] = []
        self._schedules = schedules
        self._open: list[Saved] = []
        self._count, self._path = 0, ""
        self._parts: set[StatePart] = set()
        self._step = 0
        self._loaded: WeakKeyDictionary[Parameter, tuple[int, Site | None]] = WeakKeyDictionary()
        """The step and the line of the latest load into each parameter."""
        self._copied_on = -1
        """The latest step on which a module was given the same weights as another."""
        self._states: WeakKeyDictionary[Optimizer, Site | None] = WeakKeyDictionary()
        self._scaler_restored = False
        self._starting: FirstUpdateAfterLoad | None = None

    def is_saved(self, parameter: Parameter) -> bool:
        return parameter in self.held or parameter in self.assumed

    def summary(self) -> str:
        """Return one line on what was restored and saved, or an empty string if nothing was."""
        resume = max(self.resumes, key=lambda each: len(each.parts(restored=True)), default=None)
        clauses = [] if resume is None else [resume.describe()]
        if self._parts:
            count = counted(self._count, "time") if self._count > 1 else "once"
            where = f"{', last' if self._count > 1 else ''} to {file_name(self._path)}" if self._path else ""
            clauses.append(f"saved the {listed(self._parts)} {count}{where}")
        return "; ".join(clauses)

    @on(Saved)
    def on_saved(self, fact: Saved) -> None:
        self.held.update(fact.held)
        self.assumed.update(fact.alike)
        if len(self._open) < MAX_FILES:
            self._open.append(fact)
        if fact.path is not None and fact.parts:
            self._count += not any(each.path is not None and each.parts for each in self._open[:-1])
            self._path = fact.path if StatePart.WEIGHTS in fact.parts or not self._path else self._path
            self._parts |= fact.parts

    @on(TensorsPickled)
    def on_tensors_pickled(self, _: Fact) -> None:
        self.has_pickled = True

    @on(Backward)
    def on_backward(self, fact: Backward) -> list[Fact] | None:
        self._step = fact.step
        return self._close() if self._open else None

    @on(End)
    def on_end(self, fact: End) -> list[Fact] | None:
        """A program that did not finish may have been between two files of a checkpoint."""
        if fact.ending is not Ending.COMPLETED:
            return None
        return [*(self._close() if self._open else ()), SavesEnded()]

    def _close(self) -> list[Fact]:
        saves, self._open = self._open, []
        missing = [p for p in saves[-1].trained if not self.is_saved(p)]
        models = [each for each in saves if StatePart.WEIGHTS in each.parts or each.frozen or each.taken]
        room = PACKING * sum(each.other_elements for each in models)
        if room and room >= sum(math.prod(parameter.shape) for parameter in missing):
            self.assumed.update(missing)
        return [Checkpoint(saves)]

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        if self.averaging is None and (found := averaging.find(flow)) is not None:
            self.averaging = found
            for resume in self.resumes:
                self._note_average(resume)

    @on(Loaded)
    def on_loaded(self, fact: Loaded) -> None:
        self._loaded.update(dict.fromkeys(fact.parameters, (fact.step, fact.site)))

    @on(WeightsLoaded)
    def on_weights_loaded(self, fact: WeightsLoaded) -> None:
        self._loaded.update(dict.fromkeys(fact.parameters, (self._step, fact.site)))
        if fact.duplicates:
            self._copied_on = self._step

    @on(StateLoaded)
    def on_state_loaded(self, fact: StateLoaded) -> None:
        self._states[fact.optimizer] = fact.site

    @on(ScalerRestored)
    def on_scaler_restored(self, _: Fact) -> None:
        self._scaler_restored = True

    @on(FirstUpdateAfterLoad)
    def on_first_update_after_load(self, fact: FirstUpdateAfterLoad) -> None:
        self._starting = fact

    @on(Update)
    def on_update(self, fact: Update) -> list[Fact] | None:
        if self._starting is None or self._starting.optimizer is not fact.optimizer:
            return None
        resume, self._starting = self._resume(self._starting, fact), None
        if resume is None or len(self.resumes) >= MAX_RESUMES:
            return None
        self.resumes.append(resume)
        self._note_average(resume)
        return [resume]

    def _resume(self, start: FirstUpdateAfterLoad, update: Update) -> Resume | None:
        optimizer = start.optimizer
        loaded = self._loaded_with(start.files[0])
        own = [part for each in optimizer.parameters for part in (each, *each.parts) if part in loaded]
        sizes, loaded_at = {math.prod(each.shape) for each in own}, loaded[own[0]] if own else None
        fitting = [each for each in reversed(start.files) if sizes & each.sizes.keys()]
        file = start.equal_to or max(fitting, key=lambda each: len(sizes & each.sizes.keys()), default=None)
        with_state = next((each for each in start.files if each.optimizer_sizes), None)
        has_state = with_state is not None and optimizer in self._states
        if (source := file or (with_state if has_state else None)) is None:
            return None
        resume = Resume(optimizer, source, start.files, {}, {StatePart.WEIGHTS: loaded_at or source.site})
        if file is not None or (start.differs_from is not None and not own):
            resume.restored[StatePart.WEIGHTS] = file is not None
        if has_state or (update.keeps_state and update.state_was_empty):
            resume.restored[StatePart.OPTIMIZER] = has_state
            resume.sites[StatePart.OPTIMIZER] = self._states.get(optimizer) or optimizer.built_at
        # A scheduler may have been given a wrapper of the optimizer.
        if schedules := [each for each in self._schedules.all() if each.optimizer.parameters == optimizer.parameters]:
            # A program may also bring a schedule back by stepping it.
            resume.restored[StatePart.SCHEDULE] = any(s.start or s.steps or s.restored_at for s in schedules)
            resume.sites[StatePart.SCHEDULE] = schedules[-1].restored_at or schedules[-1].scheduler.built_at
        if start.scales:
            resume.restored[StatePart.SCALER] = self._scaler_restored
        return resume

    def _loaded_with(self, file: Loaded) -> dict[Parameter, Site | None]:
        """Return the parameters that were loaded between the same two steps as a file was, each with its line."""
        return {parameter: site for parameter, (step, site) in self._loaded.items() if step == file.step}

    def _note_average(self, resume: Resume) -> None:
        """An average can only have been restored from files that hold the weights twice."""
        if self.averaging is None or not resume.restored.get(StatePart.WEIGHTS):
            return
        own = set(resume.optimizer.parameters)
        sizes = Counter(math.prod(parameter.shape) for parameter in own if len(parameter.shape) > 1)
        stored = sum((Counter(file.sizes) for file in resume.files), Counter[int]())
        others = [parameter for parameter in self._loaded_with(resume.file) if not parameter.optimizers]
        resume.sites[StatePart.AVERAGE] = self.averaging.site
        if any(stored[size] < 2 * count for size, count in sizes.items()):
            resume.restored[StatePart.AVERAGE] = False
        elif len(others) >= len(own) and self._copied_on != resume.file.step:
            resume.restored[StatePart.AVERAGE] = True


def listed(parts: set[StatePart] | list[StatePart]) -> str:
    *first, last = [part.value for part in StatePart if part in parts]
    return f"{', '.join(first)} and {last}" if first else last


def file_name(path: str) -> str:
    """Return the last two parts of a path, which are enough to tell one checkpoint from another."""
    parts = PurePath(path).parts
    return str(PurePath(*parts[-2:])) if parts else "a file"
