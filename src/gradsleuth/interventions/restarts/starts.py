"""What each of the three starts does: save and go on, resume and be killed in a save, and resume once more."""

from __future__ import annotations

import atexit
import os
import resource
import signal
import threading
import time
from pathlib import Path

from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.values import has_ranks
from gradsleuth.facts.restarts import LoadNotes, SaveNotes, StartKind, StartNotes, StartPlan, StateKind
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions.clock import Clock
from gradsleuth.interventions.restarts import digests, state
from gradsleuth.interventions.restarts.recorder import StartRecorder
from gradsleuth.record import notes as files

MAX_SAVES = 2  # After the second save, a resume that repeats an epoch differs from one that starts afresh.
SECOND_SAVE_SECONDS = 8.0  # A second save is waited for until this long after the first step,
FIRST_SAVE_SECONDS = 30.0  # and the first until this long,
FIRST_SAVE_STEPS = 16  # or for this many steps of a slow program.
MIN_UPDATES = 3  # After the save, or after a resume, the program goes on for this many updates,
MIN_STEPS, MIN_SECONDS = 16, 3.0  # and for this many steps or this long. It then stops at its next save,
MAX_SECONDS = 12.0  # or after this long.
MAX_STEPS = 10_000  # This bounds the notes.
POLL_SECONDS = 0.05


class _Start(StartRecorder):
    def __init__(self, plan: StartPlan, folder: Path) -> None:
        super().__init__(plan, folder)
        self._clock, self._since = Clock(), (0, 0)

    def begin_following(self) -> None:
        self._clock, self._since = Clock(), (len(self.notes.steps), len(self.notes.updates))

    def has_followed_enough(self) -> bool:
        steps, updates = len(self.notes.steps) - self._since[0], len(self.notes.updates) - self._since[1]
        has_updates = updates >= MIN_UPDATES or (not self.notes.updates and steps >= MIN_STEPS)
        return has_updates and (steps >= MIN_STEPS or self._clock.seconds > MIN_SECONDS)

    def is_out_of_time(self, seconds: float = MAX_SECONDS) -> bool:
        return len(self.notes.steps) >= MAX_STEPS or (self.has_followed_enough() and self._clock.seconds > seconds)


class FirstStart(_Start):
    """Asks for a copy of the program's files after a save, and goes on as if nothing had happened."""

    def __init__(self, plan: StartPlan, folder: Path) -> None:
        super().__init__(plan, folder)
        self._total, self._has_saved, self._copies = Clock(), False, 0
        self._pending: SaveNotes | None = None

    def on_save(self, stack: tuple[Site, ...]) -> None:
        self._has_saved = True
        if self._pending is None and self._wants_save():
            self._pending = SaveNotes(stack, ended_pass=self.samples.ended_pass)
            if threading.current_thread() is threading.main_thread():
                # Only some ranks may be saving, so a sharded model cannot be called here.
                self._pending.at_save = self.take_state(calls_models=not self.states.is_sharded)
            self.notes.saves.append(self._pending)
            self.write()

    def _wants_save(self) -> bool:
        return not self._copies or (self._copies < MAX_SAVES and self._total.seconds < SECOND_SAVE_SECONDS)

    def on_step(self, *, may_call_models: bool) -> None:
        notes = self.notes
        if notes.initial is None:
            notes.initial, self._total = self.take_state(calls_models=False), Clock()
            self.write()
        if self._copies:
            is_over = self.is_out_of_time() or (self._has_saved and self.has_followed_enough())
        else:
            is_late = self._total.seconds > FIRST_SAVE_SECONDS and len(notes.steps) >= FIRST_SAVE_STEPS
            is_over = is_late or len(notes.steps) >= MAX_STEPS
        is_pending, is_over = self.agree(self._pending is not None, is_over)
        self._has_saved = False
        if is_pending:
            self._have_files_copied(may_call_models=may_call_models)
        elif is_over:
            self.finish()

    def _have_files_copied(self, *, may_call_models: bool) -> None:
        if self._pending is None:
            self.notes.saves.append(SaveNotes((), ended_pass=self.samples.ended_pass))
        self._pending, self._copies = None, self._copies + 1
        self.notes.saves[-1].at_next_step = self.take_state(calls_models=may_call_models)
        self.write()
        while self.saves_in_progress:
            time.sleep(POLL_SECONDS)
        self.agree(True)
        if self.rank == 0:
            (request := files.request_file(self.folder)).touch()
            while request.exists():
                time.sleep(POLL_SECONDS)
        self.agree(True)
        self.begin_following()


class LaterStart(_Start):
    """Notes the state with which the program begins. If it has resumed, it goes on until it is killed in a save."""

    def __init__(self, plan: StartPlan, folder: Path) -> None:
        super().__init__(plan, folder)
        self._largest_file, self._limits = 0, resource.getrlimit(resource.RLIMIT_FSIZE)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores this signal.

    def _first_start(self) -> StartNotes:
        return files.read(Path(self.plan.earlier[min(self.rank, len(self.plan.earlier) - 1)]), StartNotes)

    def known_names(self) -> list[str]:
        initial = self._first_start().initial
        return list(initial.modules) if initial is not None else []

    def on_load(self, loaded: object, path: str | None) -> None:
        real = os.path.realpath(path) if path else "\0"
        saved = [file for file in self.plan.files if file == real or file.startswith(real + os.sep)]
        is_unknown = os.path.isdir(real) or self.plan.kind is StartKind.AFTER_KILL  # These have no digests to go by.
        if saved and not self.notes.updates and (is_unknown or self._holds_saved_state(loaded)):
            self._largest_file = max([self._largest_file, *map(os.path.getsize, filter(os.path.exists, saved))])
            self.notes.loads.append(LoadNotes(real, user_site()))
            if not self.notes.steps and self.forget_step():
                self.notes.initial = None
            self.write()

    def _holds_saved_state(self, loaded: object) -> bool:
        """A file of metrics or of prepared data is no checkpoint. A whole tensor has no shard's digest."""
        states = self._first_start().saved_states
        known = {
            item.digest for each in states for item in each.of_kind(StateKind.WEIGHT, StateKind.UNTRAINED).values()
        }
        found = (digests.of_tensor(each) in known for each in state.tensors_in(loaded))
        return any(each.is_sharded for each in states) or any(found)

    def on_evaluation(self) -> None:
        """A program that finds its training done may only load its model and evaluate it."""
        notes = self.notes
        if notes.loads and notes.initial is None and notes.reloaded is None and self.plan.is_finished:
            notes.reloaded = self.take_state(calls_models=not has_ranks())
            self.write()

    def on_step(self, *, may_call_models: bool) -> None:
        notes = self.notes
        if notes.is_to_be_killed:
            resource.setrlimit(resource.RLIMIT_FSIZE, self._limits)
            notes.is_to_be_killed = False
            self.write()
        if notes.initial is None:
            notes.initial = self.take_state(calls_models=may_call_models and self.plan.kind is StartKind.RESUMED)
            self.write()
        is_over = (
            bool(notes.updates) if self.plan.kind is StartKind.AFTER_KILL else self.is_out_of_time(2 * MAX_SECONDS)
        )
        if self.agree(is_over)[0]:
            self.finish()

    def on_backward(self) -> None:
        """A program may call its model before it loads, so only now is it certain that it has not resumed."""
        initial = self.notes.initial
        if self.notes.steps or initial is None:
            return
        has_resumed = self.notes.loads or self._first_start().save_with_weights_of(initial)
        if self.plan.kind is StartKind.RESUMED and not self.agree(bool(has_resumed))[0]:
            self._load_model()
            self.finish()
        self.begin_following()

    def _load_model(self) -> None:
        save = self._first_start().copied_save
        live = save and (save.at_save or save.at_next_step)
        if live and not live.is_sharded and self.rank == 0 and self.states.load(self.plan.files, live):
            self.notes.reloaded = self.take_state(calls_models=True)

    def on_save(self, stack: tuple[Site, ...]) -> None:
        """A limit on the size of files makes the kernel kill the process in mid-write, whichever library writes."""
        if self.plan.kind is StartKind.AFTER_KILL or not self.has_followed_enough():
            return
        resource.setrlimit(resource.RLIMIT_FSIZE, self._limits)  # An earlier file may have been within the limit.
        largest = self._largest_file or max(map(os.path.getsize, filter(os.path.exists, self.plan.files)), default=0)
        self.notes.is_to_be_killed, self.notes.last_save_at = bool(largest), next(iter(stack), None)
        self.write()
        if largest:
            for descriptor in (1, 2):  # These lead to a file too.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest // 2, self._limits[1]))

    def write_at_exit(self) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, self._limits)
        self.notes.is_to_be_killed = False
        super().write_at_exit()


def start(encoded_settings: str) -> None:
    """Call this in a copy of the program, once it has imported torch."""
    begin(Path(Settings.decode(encoded_settings).notes or ""))


def begin(folder: Path) -> StartRecorder:
    plan = files.read(folder / files.PLAN_FILE, StartPlan)
    recorder = (FirstStart if plan.kind is StartKind.FIRST else LaterStart)(plan, folder)
    recorder.install()
    atexit.register(recorder.write_at_exit)
    return recorder
