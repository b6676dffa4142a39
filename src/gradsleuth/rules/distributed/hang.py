"""Ranks wait for one that never comes, until they are killed or a timeout is raised.

After `--hang-after` seconds, while the job still hangs, the finding says which rank is in which collective on which
line, and where the others are. It is withdrawn if the wait ends well. A timeout or a lost connection that ends the
program is explained in the same way.

Bad:

    import datetime
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    model = DistributedDataParallel(model)
    for x, y in batches[rank::2]:
        train_on(x, y)
    total = torch.ones(1)
    if rank == 0:
        dist.all_reduce(total, group=group)
    dist.barrier()

Good:

    model = DistributedDataParallel(model)
    for x, y in batches[rank::2]:
        train_on(x, y)
    total = torch.ones(1)
    dist.all_reduce(total)
    dist.barrier()
"""

from __future__ import annotations

import os

from gradsleuth.analysis.code import branches, source
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.ranks import HangReport, RankState, RankStatus, WaitEnded, phrase
from gradsleuth.facts.subjects import Site
from gradsleuth.rules.base import Rule

MAX_PARTIES = 6  # Groups of ranks in the same place that are spelled out.

_FAILED = (RankState.TIMED_OUT, RankState.CUT_OFF)
_WAITING = (RankState.WAITING, *_FAILED)
_GONE = {RankState.FINISHED: "finished", RankState.STOPPED: "been stopped", RankState.CRASHED: "crashed"}
_SAME_CALLS = "make every rank call the same collectives in the same order, and take the same number of steps"

Party = list[RankStatus]


class Hang(Rule):
    name = "distributed/hang"
    uses = (Component.RANKS,)

    def _key(self, site: Site | None) -> str:
        """One hang is one finding, from whichever rank it is seen."""
        return self.name

    @on(WaitEnded)
    def ended(self, _: WaitEnded) -> None:
        self.withdraw(None)

    @on(HangReport)
    def called(self, roll: HangReport) -> None:
        own, failed = roll.own, roll.own.state in _FAILED
        if failed and any(other.state in (RankState.CRASHED, RankState.STOPPED) for other in roll.others):
            return  # That rank's own error is the cause.
        lost = _lost(roll)
        parties: dict[object, Party] = {}
        for each in sorted([own, *roll.others], key=lambda each: each.rank):
            state = RankState.WAITING if each.state in _WAITING else each.state
            place = [(os.path.basename(site.file), site.line) for site in each.stack]
            parties.setdefault((each.rank in lost, state, each.call, each.step, *place), []).append(each)
        groups = sorted(parties.values(), key=lambda party: (_is_absent(party, lost), not _is_by_rank(party)))
        waiting, absent = groups[0], [party for party in groups if _is_absent(party, lost)]
        severity, reason, fix = _verdict(roll, lost, groups, absent)
        call = f"{phrase(_ranks(waiting))} {'waits' if len(waiting) == 1 else 'wait'} in {waiting[0].call}"
        unheard = lost - {other.rank for other in roll.others}
        others = [*absent, *(party for party in groups[1:] if not _is_absent(party, lost))][: MAX_PARTIES - 1]
        ending = {RankState.TIMED_OUT: "timed out", RankState.CUT_OFF: "lost its connection"}.get(own.state)
        self.report(
            Severity.ERROR if failed else severity,
            f"{call}, and {reason}",
            at=_site(waiting),
            fix=fix,
            related=[
                (branches.guard(_site(waiting)) if _is_by_rank(waiting) else None, "only some ranks come past this"),
                *((_site(party), f"{phrase(_ranks(party))}: {_doing(party, lost)}") for party in others),
            ],
            details=[
                *(_account(party, lost) for party in [waiting, *others]),
                *([f"{phrase(unheard)}: no word at all"] if unheard else []),
                f"rank {own.rank} {ending or f'has waited for {own.seconds:.0f} s'}",
            ],
            evidence={
                "collective": waiting[0].call,
                "waiting": phrase(_ranks(waiting)),
                "missing": phrase([*unheard, *(r for party in groups[1:] for r in _ranks(party))])
                if others or unheard
                else None,
                "seconds": None if failed else round(own.seconds),
            },
        )


def _lost(roll: HangReport) -> set[int]:
    """A connection closes when a process ends, and one that ends in good order says so first."""
    explained = any(other.state in (RankState.FINISHED, RankState.TIMED_OUT) for other in roll.others)
    unaccounted = {other.rank for other in roll.others if other.state in (RankState.RUNNING, RankState.WAITING)}
    alone = roll.own.state is RankState.CUT_OFF and not explained and len(unaccounted) == 1
    return roll.silent | (unaccounted if alone else set())


def _verdict(roll: HangReport, lost: set[int], groups: list[Party], absent: list[Party]) -> tuple[Severity, str, str]:
    killed = "find out why that process ended or froze: look for an out-of-memory kill or a failed machine"
    if roll.store_lost:
        return Severity.WARNING, "the store does not answer, so the process that hosts it has very likely ended", killed
    if lost:
        return Severity.ERROR, f"{phrase(lost)} died or froze without a word", killed
    for party in absent:
        if party[0].state in _GONE:
            verb = "has" if len(party) == 1 else "have"
            return Severity.ERROR, f"{phrase(_ranks(party))} {verb} {_GONE[party[0].state]}", _SAME_CALLS
    if roll.own.state is RankState.CUT_OFF and not any(other.state is RankState.TIMED_OUT for other in roll.others):
        return Severity.ERROR, "another rank died without a word", killed
    if absent:
        late = [rank for party in absent for rank in _ranks(party)]
        fix = "if that work is meant to take this long, raise the group's timeout and --hang-after; or else "
        return Severity.WARNING, f"{phrase(late)} {'has' if len(late) == 1 else 'have'} not come", fix + _SAME_CALLS
    if len(groups) > 1:
        other = groups[1]
        steps = f" on step {other[0].step + 1}" if other[0].call == groups[0][0].call else ""
        return Severity.WARNING, f"{phrase(_ranks(other))} in {other[0].call}{steps}", _SAME_CALLS
    return Severity.NOTE, "no rank is missing", "check the network, and that all pass the same group and sizes"


def _is_absent(party: Party, lost: set[int]) -> bool:
    return party[0].rank in lost or party[0].state not in _WAITING


def _is_by_rank(party: Party) -> bool:
    return any(branches.BY_RANK.search(source.line(branches.guard(site))) for site in party[0].stack)


def _ranks(party: Party) -> list[int]:
    return [each.rank for each in party]


def _site(party: Party) -> Site | None:
    return next(iter(party[0].stack), None)


def _doing(party: Party, lost: set[int]) -> str:
    first = party[0]
    if first.rank in lost:
        return "last seen" + (f" in {first.call}" if first.call else "")
    return f"in {first.call}" if first.state in _WAITING else first.state.value


def _account(party: Party, lost: set[int]) -> str:
    first = party[0]
    lines = " from ".join(f"{os.path.basename(site.file)}:{site.line}" for site in first.stack)
    where = f" at {lines}" if lines else ""
    return f"{phrase(_ranks(party))}: {_doing(party, lost)}{where}, on step {first.step + 1}"
