"""The report of `gradsleuth memory`, in words."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from gradsleuth.facts.findings import Finding, Place, Severity
from gradsleuth.facts.memory_profile import Allocation, DeviceProfile, MemoryProfile, Scaling
from gradsleuth.facts.units import size
from gradsleuth.record.state import Record
from gradsleuth.reports import resources, text
from gradsleuth.reports.text import Line

_KINDS = {"other": "data and other"}
MOMENTS = {"after_forward": "after forward", "backward_peak": "backward peak", "after_optimizer": "after optimizer"}
_PHASES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "evaluation": "in a model call without gradients",
}
_VERDICTS = {
    "honest": ("not a leak, but the honest cost of this graph", "good"),
    "leak": ("a leak", "error"),
    "growth": ("a leak, unless you mean to collect these tensors", "warning"),
    "unknown": ("too few steps to tell a leak", "warning"),
}


def report(record: Record, shown: Collection[Finding] = ()) -> list[Line]:
    """Findings in `shown` are on the screen already."""
    lines = text.diagnostics(record, shown)
    profiles = [process.profile for process in record.processes if process.profile and process.profile.devices]
    alarmed = any(f.severity is not Severity.NOTE and f.rule != "memory/out-of-memory" for f in record.findings)
    if not profiles:
        lines.append([("gradsleuth: ", "strong"), ("no training was seen, so no memory was measured", "warning")])
        return lines + _indented(*remarks(record, None))
    profile = max(profiles, key=lambda profile: profile.devices[0].peak)
    for number, footprint in enumerate(profile.devices):
        minor = number > 0 and footprint.device == "cpu" and not footprint.verdict.bytes_per_step
        page = Page(footprint, profile, record.directory)
        details = (page.holders(), page.verdict(alarmed), page.growth(), page.remedies())
        for section in (page.heading(), page.table(), *(() if minor else details)):
            lines += [*written, []] if (written := list(section)) else []
    return lines + _indented(*remarks(record, profile))


def remarks(record: Record, profile: MemoryProfile | None) -> Iterator[str]:
    if profile is not None:
        passes = text.count(profile.steps, "backward pass", "es")
        yield f"metered {passes} and {text.count(profile.updates, 'optimizer step')}"
        yield from profile.caveats
    others = [p.profile for p in record.processes if p.profile and p.profile.devices and p.profile is not profile]
    if others:
        peaks = ", ".join(size(other.devices[0].peak) for other in others)
        yield f"this is the largest of {len(others) + 1} processes; the rest peak at {peaks}"
    if not record.processes:
        yield "no Python process imported torch; one that runs with -I, -E or -S cannot be reached"
    if record.status:
        yield from text.ending(record)
        yield from resources.kill(record, states=profile is None)
    for error in record.internal_errors:
        yield f"internal error, which switched off {error.part}: {error.message}"


def _indented(*texts: str) -> list[Line]:
    return [[(f"  {each}", "")] for each in texts]


def _title(title: str) -> Line:
    return [(title, "strong")]


class Page:
    def __init__(self, footprint: DeviceProfile, profile: MemoryProfile, directory: str | None) -> None:
        self._it, self._profile, self._directory = footprint, profile, directory
        self._cut_short = profile.unfinished and footprint.step > profile.steps

    def heading(self) -> Iterator[Line]:
        it = self._it
        verb = "needs at least" if self._cut_short else "peaks at"
        claim = f"step {it.step} {verb} {size(it.peak)} on {it.device}, {_PHASES.get(it.peak_phase, it.peak_phase)}"
        line = f" from {self._where(it.backward)}" if it.backward and it.peak_phase == "backward" else ""
        yield [("gradsleuth: ", "strong"), (claim + line, "strong")]
        if self._cut_short:
            yield from _indented("it did not end, so the figures below are of the part that ran")
        if it.allocator_peak is not None:
            yield from _indented(f"the allocator's own peak, with workspaces, is {size(it.allocator_peak)}")

    def table(self) -> Iterator[Line]:
        moments = self._it.moments
        heads = [MOMENTS.get(each.name, each.name.replace("_", " ")) for each in moments]
        rows = [("", heads)]
        for kind in moments[0].kinds:
            cells = [size(each.kinds[kind]) if each.kinds[kind] else "-" for each in moments]
            rows.append((_KINDS.get(kind, kind.replace("_", " ")), cells))
        rows.append(("total", [size(each.bytes) for each in moments]))
        for name, cells in rows:
            row = "".join(f"{cell:>{len(head) + 3}}" for cell, head in zip(cells, heads, strict=True))
            yield [(f"  {name:17}{row}", "strong" if name in ("", "total") else "")]

    def holders(self) -> Iterator[Line]:
        for title, holders in (("lines", self._it.lines), ("modules", self._it.modules)):
            if holders:
                yield from [[]] if title == "modules" else []
                yield _title(f"{title} that hold most at the peak")
            for holder in holders:
                figures = f"{size(holder.bytes):>9} {holder.bytes / self._it.peak:4.0%}"
                yield from self._holder(holder, figures, "(line unknown)" if title == "lines" else "")

    def verdict(self, alarmed: bool) -> Iterator[Line]:
        verdict = self._it.verdict
        words, role = _VERDICTS.get(verdict.kind, (verdict.kind, ""))
        if alarmed and verdict.kind == "honest":
            words, role = "no tensors pile up in these steps, but see the findings above", "warning"
        yield [("verdict: ", "strong"), (words, role)]
        yield from _indented(verdict.reason)
        for holder in verdict.holders:
            yield from self._holder(holder, f"{size(holder.bytes):>9} a step")
        if verdict.kind == "leak":
            yield [
                ("  fix: ", "strong"),
                ("keep loss.item() or tensor.detach(), and detach any state that is carried over", ""),
            ]

    def growth(self) -> Iterator[Line]:
        it = self._it
        if it.growth or it.batch or self._profile.budget:
            yield _title("how the cost grows")
        for growth in it.growth:
            line = self._where(growth.place) if growth.place is not None else "one operator"
            loop = f", which the loop at {self._where(growth.loop)} walks" if growth.loop else ""
            yield from _indented(f"{line} is quadratic in the sequence length{loop}")
            yield from _indented(f"  {growth.reason}: {size(growth.bytes)} in all")
        if it.growth:
            total = sum(growth.bytes for growth in it.growth)
            yield from _indented(f"at twice the length, those {size(total)} become {size(4 * total)}")
        if it.batch is not None:
            each = f"each sample takes {size(it.batch.bytes_per_sample)}"
            yield from _indented(f"{each}, in a batch of {it.batch.size:,} ({it.batch.basis})")
        if self._profile.budget is not None:
            yield [("  " + self._fit(self._profile.budget, it.batch), "strong")]

    def remedies(self) -> Iterator[Line]:
        budget = self._profile.budget
        yield _title("remedies, by what each alone would save")
        if not self._it.remedies:
            yield from _indented("none that gradsleuth knows would save much of this peak")
        for remedy in self._it.remedies:
            fits = "; this fits the budget" if budget is not None and remedy.peak <= budget < self._it.peak else ""
            yield [(f"{size(remedy.saves):>9} {remedy.saves / self._it.peak:4.0%}  {remedy.action}", "")]
            yield [(" " * 16 + remedy.effect + fits, "warning" if remedy.changes_gradients else "")]

    def _fit(self, budget: int, batch: Scaling | None) -> str:
        within = f"the budget of {size(budget)}"
        if batch is None or batch.fits is None:
            side = "within" if self._it.peak <= budget else "over"
            return f"the peak is {side} {within}; no module's input shows the batch size"
        if not batch.fits:
            return f"not even one sample fits {within}: {size(batch.fixed_bytes)} does not depend on the batch"
        until = ", but only until more piles up" if self._it.verdict.bytes_per_step else ""
        if self._cut_short:
            return (
                f"no batch over {batch.fits:,} fits {within}; measure again with a smaller one, so that the step ends"
            )
        return f"a batch of {batch.fits:,} fits {within}{until}"

    def _holder(self, holder: Allocation, figures: str, unplaced: str = "") -> Iterator[Line]:
        places = [place for place in (holder.place, holder.inner) if place is not None]
        line = " > ".join(map(self._where, places)) or unplaced
        yield [(f"{figures}  ", ""), (f"{line}  " if line else "", "strong"), (holder.what, "")]
        if places and places[-1].source:
            yield [(" " * len(figures) + "  | ", "margin"), (places[-1].source.strip(), "")]

    def _where(self, place: Place) -> str:
        return resources.where(place, self._directory)
