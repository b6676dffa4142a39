"""What the entries of a record add up to, for one process and for a whole run."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsleuth.facts.findings import Finding, InternalError, NotChecked, Summary
from gradsleuth.facts.memory_profile import MemoryProfile, MemoryState
from gradsleuth.facts.timing import StepTimeline, Timing
from gradsleuth.record.entries import Entry, decode, decode_finding, decode_nested

SIGKILL = 9  # Windows has no name for it, and may read a record made elsewhere.
FIGURES: dict[str, type] = {"timing": Timing, "timeline": StepTimeline, "memory": MemoryState, "profile": MemoryProfile}
"""The kinds of entry of which the latest counts. Each is the field of `Process` with that name."""


@dataclass
class Process:
    findings: dict[str, Finding] = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)
    not_checked: list[NotChecked] = field(default_factory=list)
    internal_errors: list[InternalError] = field(default_factory=list)
    timing: Timing | None = None
    timeline: StepTimeline | None = None
    memory: MemoryState | None = None
    profile: MemoryProfile | None = None
    rank: int | None = None
    """In its process group or, if it joined none, as its launcher said."""
    world: int = 1
    directory: str | None = None
    """That its run was started in, where the runs of several machines are merged."""

    @property
    def trained(self) -> bool:
        return bool(self.summary.steps or self.summary.updates or self.findings)

    def apply(self, entry: Entry) -> None:
        kind = entry["kind"]
        if kind == "finding":
            self.findings[entry["key"]] = decode_finding(entry)
        elif kind == "process":
            self.rank = int(entry["rank"]) if str(entry.get("rank")).isdecimal() else None
        elif kind == "rank":
            self.rank, self.world = int(entry["rank"]), int(entry["world"])
        elif kind == "withdrawal":
            self.findings.pop(entry["key"], None)
        elif kind == "status":
            summary = decode(Summary, entry["summary"])
            first, last = (None if x is None else float(x) for x in (summary.first_loss, summary.last_loss))
            self.summary = dataclasses.replace(summary, first_loss=first, last_loss=last)
            self.not_checked = [decode(NotChecked, each) for each in entry["not_checked"]]
        elif kind == "internal_error":
            self.internal_errors.append(decode(InternalError, entry))
        elif kind in FIGURES:
            setattr(self, kind, decode_nested(FIGURES[kind], entry))


@dataclass
class Record:
    processes: list[Process] = field(default_factory=list)
    """Each that imported torch."""
    command: list[str] = field(default_factory=list)
    directory: str | None = None
    rules: list[str] = field(default_factory=list)
    skipped_rules: list[str] = field(default_factory=list)
    status: int | None = None
    """The command's exit status, or minus the signal that ended it. None until it has ended."""
    peak_resident: int | None = None
    """In bytes, of the command's largest process."""
    oom_kills: int | None = None
    """How many processes the kernel killed for want of memory while it ran, where the kernel tells."""
    profiled: bool = False
    """It is a run of `gradsleuth memory`."""

    def apply(self, entry: Entry) -> None:
        if entry["kind"] == "run":
            self.command, self.directory = entry["command"], entry["directory"]
            self.rules, self.skipped_rules = entry["rules"], entry["skipped_rules"]
            self.profiled = entry.get("profiled", False)
        elif entry["kind"] == "exit":
            self.status = entry["status"]
            self.peak_resident, self.oom_kills = entry.get("peak_resident"), entry.get("oom_kills")

    @property
    def trainers(self) -> list[Process]:
        """In the order of their ranks."""
        return sorted((p for p in self.processes if p.trained), key=lambda process: process.rank or 0)

    @property
    def world(self) -> int:
        """The number of ranks in the job, some of which may be in another machine's record."""
        return max((max(p.world, 1 + (p.rank or 0)) for p in self.processes if p.trained or p.world > 1), default=1)

    @property
    def killed(self) -> list[Process]:
        """Those that never said goodbye, if SIGKILL is or may be why. A launcher turns it into a status."""
        suspect = self.status is not None and (self.status == -SIGKILL or self.status > 0)
        return [p for p in self.processes if suspect and p.summary.ending == "running" and p.memory is not None]

    @property
    def findings(self) -> list[Finding]:
        """One for each fault, however many processes saw it. Errors come first, then the earliest."""
        merged: dict[str, Finding] = {}
        ranks: dict[str, set[int]] = {}
        every = [(finding, process) for process in self.trainers for finding in list(process.findings.values())]
        several = self.world > 1
        for finding, process in sorted(every, key=lambda pair: (pair[0].severity.rank, pair[0].step)):
            key = finding.key.replace(f"@{process.directory}{os.sep}", "@")
            merged.setdefault(key, finding)
            ranks.setdefault(key, set()).update([process.rank] if several and process.rank is not None else [])
        return [dataclasses.replace(finding, ranks=tuple(sorted(ranks[key]))) for key, finding in merged.items()]

    @property
    def not_checked(self) -> list[NotChecked]:
        """What any process that trained could not check, and the rules that were not chosen."""
        found = {finding.rule for finding in self.findings}
        reasons = {entry.rule: entry.reason for process in self.trainers for entry in process.not_checked}
        if not self.trainers:
            reasons = dict.fromkeys(self.rules, "no training ran")
        reasons |= dict.fromkeys(self.skipped_rules, "not selected")
        return [NotChecked(rule, reason) for rule, reason in reasons.items() if rule not in found]

    @property
    def internal_errors(self) -> list[InternalError]:
        errors = (error for process in self.processes for error in process.internal_errors)
        return list({(error.part, error.message): error for error in errors}.values())


def merge(records: Sequence[Record]) -> Record:
    """The runs of one job on several machines, as one. The command and the directory are the first's."""
    statuses = [record.status for record in records]
    kills = [record.oom_kills for record in records if record.oom_kills is not None]
    rules = list(dict.fromkeys(rule for record in records for rule in record.rules))
    return dataclasses.replace(
        records[0],
        processes=[dataclasses.replace(p, directory=record.directory) for record in records for p in record.processes],
        rules=rules,
        skipped_rules=[rule for rule in records[0].skipped_rules if rule not in rules],
        status=next(filter(None, statuses), None if None in statuses else 0),
        peak_resident=max((record.peak_resident or 0 for record in records), default=0) or None,
        oom_kills=sum(kills) if kills else None,
    )
