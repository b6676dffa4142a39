"""Measure the size of a long run's record and HTML page, and the time that the page takes to make and to open.

python benchmarks/html_report.py [--parameters 1000] [--steps 100000] [--ranks 1] [--keep DIR]

The record is generated: made-up facts go through the watcher's own thinning and writers. One step in 64 is measured,
which is eight times what a real run schedules, and more than the thinning keeps.
"""

import argparse
import math
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from gradsleuth.facts.base import handlers
from gradsleuth.facts.findings import Finding, Place, Severity, Summary
from gradsleuth.facts.loop import End, Ending, Update
from gradsleuth.facts.measurements import Change, Gradient, MeasuredBackward, MeasuredUpdate
from gradsleuth.facts.series import MemoryLevel
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.timing import Timing
from gradsleuth.record import writer
from gradsleuth.record.trace_writer import TraceWriter
from gradsleuth.watcher.series import SeriesRecorder

PARTS = ["attention.query", "attention.key", "attention.value", "attention.output", "feed_forward.dense"]
SITE = Site("/project/train.py", 88)
OPENINGS = 5
FIGURES = (
    "text on the screen, wall",
    "opening, wall",
    "opening, CPU",
    "slowest later plot, wall",
    "slowest later plot, CPU",
)
DRAWN = """async (at) => {
    const canvas = document.querySelectorAll(".canvas")[at];
    if (at) canvas.scrollIntoView({block: "end"});
    while (canvas.dataset.state !== "drawn" || document.querySelector("[data-state=due], [data-state=drawing]")) {
        await new Promise((done) => setTimeout(done, 20));
    }
    await new Promise(requestAnimationFrame);
}"""


def generate(folder, parameters, steps, ranks=1, measured_every=64):
    """Write a record, and return the name of the one parameter in it that never gets a gradient.

    The loss has one spike, and is NaN on one step. Only rank 0's run is long.
    """
    writer.begin_run(folder, ["python", "train.py"], ["gradient/no-gradient", "numerics/born-in-forward"], [])
    kinds = [f"{part}.{kind}" for part in PARTS for kind in ("weight", "bias")]
    names = [f"model.encoder.layers.{at // len(kinds)}.{kinds[at % len(kinds)]}" for at in range(parameters)]
    without_gradient, place, generator = (
        names[parameters * 2 // 3],
        Place(*SITE, source="loss.backward()"),
        random.Random(0),
    )
    for rank in range(ranks):
        trace = TraceWriter(folder, rank if ranks > 1 else None)
        _train(
            trace, names if not rank else [], without_gradient, steps if not rank else min(steps, 200), measured_every
        )
        record = writer.Writer(folder)
        if ranks > 1:
            record.rank(rank, ranks)
        found = [
            ("gradient/no-gradient", f"{without_gradient} never gets a gradient", 12, (without_gradient,)),
            ("numerics/born-in-forward", "log makes an infinity", steps * 3 // 4, ()),
        ]
        record.findings(
            [Finding(rule, Severity.ERROR, text, "fix it", at, rule, place, (), of) for rule, text, at, of in found]
        )
        counts = (parameters, parameters - 1, parameters - 1)
        record.status(Summary(steps, steps, 0, 0, *counts, 9.0, generator.gauss(2, 0.05), 88, 2, "completed"), [])
        waited = 0.2 * (rank == ranks * 2 // 3 > 0)
        parts = {"data_loading": 0.01 + waited, "forward": 0.1, "backward": 0.4 - waited + generator.random() / 50}
        record.figures(Timing(256, "device", sum(parts.values()), parts))
    writer.end_run(folder, 0)
    return without_gradient


def _train(trace, names, without_gradient, steps, measured_every):
    generator = random.Random(len(names))
    held = {Parameter(at, True, name): generator.lognormvariate(-3, 1) for at, name in enumerate(names)}
    alive = [(SimpleNamespace(requires_grad=True), SimpleNamespace(parameter=each)) for each in held]
    registry, run = SimpleNamespace(optimizers=[None], alive=lambda: alive), SimpleNamespace(step=0, updates=0)
    handle, optimizer = dict(handlers(SeriesRecorder(registry, run, lambda: trace))), Optimizer(0, "AdamW", SITE)
    for step in range(1, steps + 1):
        run.step = step
        rate = 3e-4 * min(50 * step / steps, (1 + math.cos(math.pi * step / steps)) / 2)
        factor = 40.0 if step == steps // 2 else math.nan if step == steps * 3 // 4 else 1.0
        loss = factor * (1.8 + 7 / (1 + 300 * step / steps) ** 0.5) * generator.lognormvariate(0, 0.05)
        trace.reading(step, loss, rate, None, SITE.line)
        handle[Update](Update(optimizer, SITE, (rate, rate / 10), 0, 0, False, True))
        if step % 8 == 1:
            handle[MemoryLevel](MemoryLevel(step, "cuda:0", 31_000_000_000 + 1000 * step))
        if held and (step <= 12 or not step % measured_every or factor != 1):
            norms = {
                p: Gradient(size * loss * (0.5 + generator.random()), True)
                for p, size in held.items()
                if p.name != without_gradient
            }
            after = SimpleNamespace(gradients=norms)
            handle[MeasuredBackward](SimpleNamespace(step=step, site=SITE, after=after, written=norms, scale=1.0))
            changes = {
                p: Change(rate, True, p in norms, held[p], rate * generator.random() * (p in norms)) for p in held
            }
            handle[MeasuredUpdate](SimpleNamespace(changes=changes, before=after))
    handle[End](End(Ending.COMPLETED))
    trace.end(steps)


def _open(page):
    """Open the page in new tabs. Yield the times to the first paint, the first screen's plots and the slowest plot.

    Plots are timed by the wall clock, and by the CPU time of the browser's processes, which depends less on load.
    """
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        system = browser.new_browser_cdp_session()

        def clocks():
            processes = system.send("SystemInfo.getProcessInfo")["processInfo"]
            return time.perf_counter(), {each["id"]: each["cpuTime"] for each in processes}

        def since(start):
            wall, cpu = clocks()
            return wall - start[0], sum(seconds - start[1].get(each, 0) for each, seconds in cpu.items())

        for _ in range(OPENINGS):
            tab = browser.new_page(viewport={"width": 1280, "height": 900})
            tab.wait_for_timeout(3000)  # Let the browser finish opening its window.
            start = clocks()
            tab.goto(page.as_uri())
            tab.evaluate(DRAWN, 0)
            opened, later = since(start), []
            for at in range(tab.locator(".canvas").count()):
                start = clocks()
                tab.evaluate(DRAWN, at)
                later.append(since(start))
            painted = tab.evaluate("performance.getEntriesByName('first-contentful-paint')[0].startTime")
            tab.close()
            yield painted / 1000, *opened, *map(max, zip(*later, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("parameters", 1000), ("steps", 100_000), ("ranks", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="a new folder, for the record and the page")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch, "run")).absolute()
        folder.mkdir()
        generate(folder, options.parameters, options.steps, options.ranks)
        print(f"record: {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.1f} MB")
        page, start = folder / "report.html", time.perf_counter()
        command = [sys.executable, "-m", "gradsleuth", "report", folder, "--html", page]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"page: {page.stat().st_size / 1e6:.1f} MB, made in {time.perf_counter() - start:.1f} s")
        for what, times in zip(FIGURES, zip(*_open(page), strict=True), strict=True):
            print(f"{what}: {statistics.median(times):.2f} s (median of {len(times)}; at most {max(times):.2f} s)")


if __name__ == "__main__":
    main()
