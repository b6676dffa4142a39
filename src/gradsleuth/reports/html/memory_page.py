"""The page of `gradsleuth memory`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gradsleuth.facts import units
from gradsleuth.facts.findings import RulePlots, Severity
from gradsleuth.facts.memory_profile import DeviceProfile, MemoryProfile
from gradsleuth.facts.series import MemoryTimeline
from gradsleuth.record.state import Record
from gradsleuth.reports import memory, text
from gradsleuth.reports.html import cards, costs, page
from gradsleuth.reports.html.page import Tile
from gradsleuth.reports.html.plots import Plot
from gradsleuth.reports.html.traces import RunTraces


class _Device(NamedTuple):
    footprint: DeviceProfile
    heading: list[str]
    verdict: text.Span
    growth: list[str]
    through: Plot | None
    across: Plot | None


def render(record: Record, plots: RulePlots, folders: Sequence[Path]) -> str:
    trails = RunTraces(*folders)
    profiled = [(each.profile, each) for each in record.processes if each.profile and each.profile.devices]
    profile, process = max(profiled, key=lambda pair: pair[0].devices[0].peak, default=(None, None))
    devices = (
        []
        if profile is None or process is None
        else [*_devices(record, profile, trails.of(process.rank).memory_timeline)]
    )
    verdict = devices[0].heading[0] if devices else "no training was seen, so no memory was measured"
    return page.render(
        "memory.html",
        verdict,
        record.directory,
        verdict=verdict,
        role=devices[0].verdict[1] if devices else "warning",
        command=page.command(record.command),
        tiles=[*_tiles(devices[0].footprint, profile.budget)] if profile else [],
        cards=cards.cards(record, trails, plots),
        findings=len(record.findings),
        devices=devices,
        budget=profile.budget if profile else None,
        moments=memory.MOMENTS,
        kind_name=costs.kind_name,
        summary=[*memory.remarks(record, profile)],
    )


def _devices(record: Record, profile: MemoryProfile, memory_timeline: MemoryTimeline | None) -> Iterator[_Device]:
    alarmed = any(f.severity is not Severity.NOTE and f.rule != "memory/out-of-memory" for f in record.findings)
    for footprint in profile.devices:
        words = memory.Page(footprint, profile, record.directory)
        same = memory_timeline is not None and (memory_timeline.device, memory_timeline.step) == (
            footprint.device,
            footprint.step,
        )
        levels = dict(enumerate(footprint.verdict.levels, 1))
        caption = f"The tensors on {footprint.device}, at the same point of each round of the loop."
        yield _Device(
            footprint,
            _texts(words.heading()),
            next(words.verdict(alarmed))[-1],
            _texts(words.growth())[1:],
            costs.through_a_step(memory_timeline, profile.budget) if same else None,
            costs.levels_plot(levels, caption, (), "round"),
        )


def _texts(lines: Iterable[text.Line]) -> list[str]:
    return [line[-1][0].removeprefix("  ") for line in lines]


def _tiles(footprint: DeviceProfile, budget: int | None) -> Iterator[Tile]:
    yield Tile("Peak", units.size(footprint.peak), f"on {footprint.device}")
    if footprint.moments and footprint.peak:
        kind, size = max(max(footprint.moments, key=lambda each: each.bytes).kinds.items(), key=lambda entry: entry[1])
        yield Tile("Largest part", f"{size / footprint.peak:.0%}", costs.kind_name(kind))
    if (batch := footprint.batch) is not None:
        yield Tile("Each sample", units.size(batch.bytes_per_sample), f"in a batch of {batch.size:,}")
        if budget is not None and batch.fits is not None:
            yield Tile("Largest batch", f"{batch.fits:,}", f"within {units.size(budget)}")
    if footprint.remedies:
        yield Tile("Best remedy saves", units.size(footprint.remedies[0].saves), footprint.remedies[0].kind)
