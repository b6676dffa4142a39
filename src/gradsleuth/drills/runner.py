"""Start the program up to three times for the experiments on checkpoints, and write their results to the record."""

import os
from collections.abc import Sequence

from gradsleuth.drills import hints, interrupted_save, resume, round_trip
from gradsleuth.drills.comparison import Judged, RestartComparison, joined
from gradsleuth.facts.findings import Finding, ResumedPart, ResumeTable, RuleCoverage, Severity, Status
from gradsleuth.facts.restarts import SavesSeen, StartKind, StartNotes, StartPlan
from gradsleuth.launch.restarts import Restarted, Restarts
from gradsleuth.record import notes
from gradsleuth.record.entries import EXPERIMENT_FILES
from gradsleuth.record.writer import Writer
from gradsleuth.rules import reporting, suppressions, wording

CLOCK_SECONDS = 0.05  # The kernel stamps files with a coarser clock than the one that Python reads.
_OTHER_FILES = (".npy", ".npz", ".pkl", ".pickle", ".joblib", ".json", ".h5")
_NO_RESUME = "started again on its saved files, the program does not resume"
_RANKING = ("lost", "differs", "restored", "not compared", "none")  # Where ranks differ, the first of these is shown.


class _Undone(Exception):
    """The experiments that have no status yet get this one."""

    def __init__(self, reason: str, status: Status = Status.NOT_CHECKED) -> None:
        self.reason, self.status = reason, status


class Drills:
    def __init__(self, restarts: Restarts, names: Sequence[str], resume_arguments: Sequence[str] = ()) -> None:
        self._restarts, self._names, self._arguments = restarts, names, resume_arguments
        self._writer = Writer(restarts.record_folder, files=EXPERIMENT_FILES)
        self._coverage: dict[str, RuleCoverage] = {}
        self._findings: dict[str, Finding] = {}
        seen = notes.read_all(restarts.folder, notes.SAVES_SEEN, SavesSeen).values()
        self._first_save = min((step for each in seen for step in each.steps), default=None)
        self._files = list(dict.fromkeys(file for each in seen for file in each.files))

    def run(self) -> None:
        try:
            self._run()
        except _Undone as undone:
            for name in self._names:
                self._set(name, undone.status, undone.reason)
        self._writer.findings(list(self._findings.values()))
        self._writer.experiments([self._coverage[name] for name in self._names])

    def _run(self) -> None:
        hastens = self._should_hasten()
        if self._restarts.obstacle:
            raise _Undone(self._restarts.obstacle)
        ended, by_file = self._start(StartPlan(StartKind.FIRST, hastens))
        first = list(by_file.values())
        if not first or (save := first[0].copied_save) is None or not save.states:
            if ended.error:
                raise _Undone(f"the program failed before its first save ({ended.error})")
            raise self._no_save(is_whole=bool(first) and first[0].has_ended and not first[0].is_altered)
        since = first[0].first_step_time - CLOCK_SECONDS
        files = self._restarts.files(since)
        plan = StartPlan(
            StartKind.RESUMED, hastens, tuple(by_file), tuple(files), is_finished=save.at_next_step is None
        )
        ended, by_file = self._start(plan, self._filled_in(files))
        later = list(by_file.values())
        comparisons = self._judge(first, later, ended, files)
        if interrupted_save.NAME not in self._names:
            return
        if not (ended.error and any(each.is_to_be_killed for each in later)):
            raise _Undone("the resumed program did not reach another save in which to be killed")
        left = self._restarts.files(since)
        plan = StartPlan(StartKind.AFTER_KILL, hastens, plan.earlier, tuple(left))
        ended, by_file = self._start(plan, self._filled_in(files))
        after = next(iter(by_file.values()), None)
        self._conclude(
            interrupted_save.NAME, [interrupted_save.judge(comparisons[0], after, ended.error, (files, left))]
        )

    def _should_hasten(self) -> bool:
        """Return whether the saves must be brought near. Raise if there is no point in starting the program."""
        changes = self._restarts.record.changes
        if self._first_save is not None:
            return changes.epochs_cut_after is not None and self._first_save >= changes.epochs_cut_after
        may_save = bool(hints.saves(self._files))
        is_unfinished = any(each.summary.ending in ("running", "crashed") for each in self._restarts.record.trainers)
        if not (changes.stopped or is_unfinished) and not (may_save and changes.epochs_cut_after is not None):
            raise self._no_save(is_whole=True)
        may_resume = self._arguments or hints.may_resume(self._files)
        if not may_resume:
            for name in (resume.NAME, interrupted_save.NAME):
                self._set(name, Status.NOT_APPLICABLE, "the program has no code that resumes")
        if is_unfinished and not changes.stopped:
            raise _Undone("the copy failed or was ended before any save")
        can_cut = may_save and may_resume and changes.stopped and changes.epochs_cut_after is not None
        if not (hints.has_framework(self._files) or can_cut):
            raise self._no_save(is_whole=False)
        return True

    def _no_save(self, *, is_whole: bool) -> _Undone:
        if is_whole or not (hints.saves(self._files) or hints.may_save_otherwise(self._files)):
            return _Undone("the program saves no weights", Status.NOT_APPLICABLE)
        setting = hints.save_interval(self._files)
        remedy = f"lower `{setting}`" if setting else "give it arguments that make the training short"
        if not hints.saves(self._files):  # The source does not show every save, such as one that a library makes.
            return _Undone(f"the copy was stopped before any save; if the program saves later, {remedy}")
        return _Undone(f"the program's first save is too far off; {remedy}")

    def _start(self, plan: StartPlan, arguments: Sequence[str] = ()) -> tuple[Restarted, dict[str, StartNotes]]:
        """Return how a start ended, and the notes of each rank by their file."""
        ended, by_rank = self._restarts.start(plan, arguments), {}
        found = notes.read_all(self._restarts.folder, plan.kind.value, StartNotes)
        for path, each in sorted(found.items(), key=lambda pair: len(pair[1].steps)):
            by_rank[each.rank] = (str(path), each)
            if each.error is not None:
                self._writer.internal_error(each.error)
                raise _Undone("switched off by an internal error")
        if ended.reason:
            raise _Undone(ended.reason)
        return ended, dict(by_rank[rank] for rank in sorted(by_rank))

    def _filled_in(self, files: dict[str, int]) -> list[str]:
        """The latest checkpoint is the last large file that was written."""
        large = [file for file, size in files.items() if size * 4 >= max(files.values())] or [""]
        folder = os.path.dirname(large[-1])
        return [word.replace("{file}", large[-1]).replace("{folder}", folder) for word in self._arguments]

    def _judge(
        self, first: list[StartNotes], later: list[StartNotes], ended: Restarted, files: dict[str, int]
    ) -> list[RestartComparison]:
        if ended.error and not any(each.updates for each in later):
            raise self._failed(first[0], later, ended.error)
        comparisons = [each for pair in zip(first, later, strict=False) if (each := self._compare(*pair, first[0]))]
        if not comparisons:
            raise self._nothing_to_compare(later)
        main = comparisons[0]
        if main.later.loads and main.save.starts_another_model and not main.first.save_with_weights_of(main.now):
            raise _Undone("another model is trained after the save, so there is nothing to compare")
        has_resumed = any(each.later.loads or each.first.save_with_weights_of(each.now) for each in comparisons)
        by_program = has_resumed and (bool(main.later.loads) or main.later.reloaded is None)
        others = any(file.endswith(_OTHER_FILES) for file in files)
        outputs = round_trip.judge(main, is_loaded_by_program=by_program, has_other_files=others)
        if not by_program or main.later.initial is None:
            self._conclude(round_trip.NAME, [outputs])
            raise self._nothing_to_compare(later)
        tables = [resume.ResumedState(each).parts() for each in comparisons]
        parts = {
            name: min((each[name] for each in tables), key=lambda p: _RANKING.index(p.status)) for name in tables[0]
        }
        self._conclude(round_trip.NAME, [outputs])
        if resume.NAME in self._names:
            rows = (ResumedPart(name, *each[:2]) for name, each in (parts | {"evaluation outputs": outputs}).items())
            self._writer.figures(ResumeTable(main.saved.updates, tuple(rows)))
            restored = [name for name, each in parts.items() if each.status == "restored"]
            evidence = Judged("restored" if "weights" in restored else "not compared", _restored(restored))
            self._conclude(resume.NAME, [evidence, *(part for each in tables for part in each.values())])
        return comparisons

    def _compare(self, first: StartNotes, later: StartNotes, main: StartNotes) -> RestartComparison | None:
        now = later.reloaded or later.initial
        save = now and (first.save_with_weights_of(now) or first.copied_save)
        if now is None or not save or not save.states:
            return None
        same_save = main.saves[min(first.saves.index(save), len(main.saves) - 1)]
        return RestartComparison(first, later, save, now, self._files, same_save)

    def _nothing_to_compare(self, later: list[StartNotes]) -> _Undone:
        if any(each.loads for each in later) or not any(each.initial for each in later):
            self._set(round_trip.NAME, Status.NOT_CHECKED, "started again, the program called no model")
            return _Undone("started again on its saved files, the program trains no further", Status.NOT_APPLICABLE)
        if self._arguments:
            return _Undone(f"{_NO_RESUME}, even with --resume-args")
        if (site := hints.mentions_resuming(self._files)) is not None:
            return _Undone(f"{_NO_RESUME}; if {wording.line(site)} is a setting for that, give it with --resume-args")
        return _Undone(_NO_RESUME, Status.NOT_APPLICABLE)

    def _failed(self, first: StartNotes, later: list[StartNotes], error: str) -> _Undone:
        """A program may refuse to overwrite its output, so only a failure that follows a load is a finding."""
        load = next((each for one in later for each in one.loads), None)
        if load is not None and not first.is_altered and first.copied_save is not None:
            finding = reporting.finding(
                resume.NAME,
                Severity.WARNING,
                "the program fails when it resumes from its own checkpoint",
                at=load.site,
                related=[(site, "it is saved here") for site in first.copied_save.stack[:1]],
                fix="load what is saved, under the same keys and into the same objects",
                details=[error],
                evidence={"steps_after_resume": len(later[0].steps)},
            )
            self._conclude(resume.NAME, [Judged("lost", findings=[finding])])
        return _Undone(f"the program failed when it was started again on its saved files ({error})")

    def _conclude(self, name: str, results: Sequence[Judged]) -> None:
        """The first result gives the status if there is no finding."""
        findings = sorted((each for result in results for each in result.findings), key=lambda each: each.severity.rank)
        for finding in filter(None, map(suppressions.apply, findings)) if name in self._names else ():
            self._findings.setdefault(finding.key, finding)
        statuses = {"restored": Status.PASSED, "lost": Status.FOUND, "differs": Status.NOT_APPLICABLE}
        status = Status.FOUND if findings else statuses.get(results[0].status, Status.NOT_CHECKED)
        self._set(name, status, findings[0].message if findings else results[0].detail)

    def _set(self, name: str, status: Status, detail: str) -> None:
        self._coverage.setdefault(name, RuleCoverage(name, status, detail))


def _restored(parts: list[str]) -> str:
    return (
        f"the resumed program had restored its {joined(parts)}" if "weights" in parts else "its weights were not found"
    )
