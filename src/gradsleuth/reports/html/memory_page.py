"""Render the page of `gradsleuth memory`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gradsleuth.facts import units
from gradsleuth.facts.findings import RulePlots
from gradsleuth.facts.memory.profile import DeviceProfile, MemoryProfile
from gradsleuth.facts.series import MemoryTimeline
from gradsleuth.record.series_reader import RunTraces
from gradsleuth.record.state import Record
from gradsleuth.reports import memory, text
from gradsleuth.reports.html import cards, costs, page
from gradsleuth.reports.html.page import Tile
from gradsleuth.reports.html.plots import Plot


class _Device(NamedTuple):
    """What the template shows about one device."""

    profile: DeviceProfile
    heading: list[str]
    verdict: text.Span
    loss: list[str]
    growth: list[str]
    within_step: Plot | None
    across_steps: Plot | None


def render(record: Record, plots: RulePlots, folders: Sequence[Path]) -> str:
    traces = RunTraces(*folders)
    process = memory.largest(record)
    profile = process.profile
    devices = [*_devices(record, profile, traces.of(process.rank).memory_timeline)] if profile else []
    return page.render(
        "memory.html",
        devices[0].heading[0] if devices else memory.why_unmeasured(record),
        devices[0].verdict[1] if devices else "warning",
        record,
        tiles=[*_tiles(profile)] if profile else [],
        cards=cards.cards(record, traces, plots),
        devices=devices,
        budget=profile.budget if profile else None,
        memory=memory,
        summary=[*memory.remarks(record, profile)],
    )


def _devices(record: Record, profile: MemoryProfile, timeline: MemoryTimeline | None) -> Iterator[_Device]:
    for device in profile.devices:
        sections = memory.DeviceSections(device, profile, record)
        same = timeline is not None and (timeline.device, timeline.step) == (device.device, device.step)
        same &= not profile.estimated
        levels = dict(enumerate(device.verdict.levels, 1))
        caption = f"The tensors on {device.device}, at the same point of each iteration of the loop."
        yield _Device(
            device,
            _texts(sections.heading()),
            next(sections.verdict())[-1],
            _texts(sections.loss())[:2],
            _texts(sections.growth())[1:],
            costs.through_a_step(timeline, profile.budget) if same else None,
            costs.levels_plot(levels, caption, (), "iteration"),
        )


def _texts(lines: Iterable[text.Line]) -> list[str]:
    return [line[-1][0].removeprefix("  ") for line in lines]


def _tiles(profile: MemoryProfile) -> Iterator[Tile]:
    device, budget = profile.devices[0], profile.budget
    yield Tile("Estimated peak" if profile.estimated else "Peak", units.size(device.peak), f"on {device.device}")
    if device.moments and device.peak:
        kind, size = max(max(device.moments, key=lambda each: each.bytes).kinds.items(), key=lambda entry: entry[1])
        yield Tile("Largest part", f"{size / device.peak:.0%}", memory.kind_name(kind))
    if (batch := device.batch) is not None:
        yield Tile("Each sample", units.size(batch.bytes_per_sample), f"in a batch of {batch.size:,}")
        if budget is not None and batch.fits is not None:
            yield Tile("Largest batch", f"{batch.fits:,}", f"within {units.size(budget)}")
    if device.remedies:
        yield Tile("Best remedy saves", units.size(device.remedies[0].saves), device.remedies[0].kind)
