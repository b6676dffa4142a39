"""Print what `gradsleuth check`, TrainParity and torchtest2 find in the same faults, and what each costs.

Each folder of peers/ holds a correct train.py and a harness for each peer. A fault is a change to one line of train.py,
so the correct program is its fixed twin. gradsleuth gets train.py alone. `make bench` installs the peers.
"""

import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).with_name("peers")
GRADSLEUTH = "gradsleuth check"
HARNESSES = {"TrainParity": "with_trainparity.py", "torchtest2": "with_torchtest2.py"}
TOOLS = (GRADSLEUTH, *HARNESSES)


@dataclass(frozen=True)
class Fault:
    name: str
    program: str
    change: tuple[str, str]
    without_test: str | None = None  # The peer that has no test for this fault.
    plan_change: tuple[str, str] | None = None  # TrainParity does not run the loop, so its plan must describe it.


FAULTS = (
    Fault(
        "A mean of means under accumulation",
        "language_model",
        ("(batch[:, 1:] != PAD).sum()", "(tokens[:, 1:] != PAD).sum() / MICROBATCHES"),
        without_test="torchtest2",
        plan_change=("use_explicit_loss_accounting=True", "use_explicit_loss_accounting=False"),
    ),
    Fault("Later tokens are visible", "language_model", (".triu(1)", ".triu(2)"), without_test="TrainParity"),
    Fault("Attention reads padding", "tagger", (", src_key_padding_mask=~mask", "")),
    Fault("The loss counts padding", "tagger", ("logits[mask], tags[mask]", "logits.flatten(0, 1), tags.flatten()")),
    Fault("A reshape mixes samples", "forecaster", ("transpose(0, 1)", "reshape(LENGTH, -1, FEATURES)")),
    Fault(
        "An input is ignored", "forecaster", ("self.site(site)", "self.site(series[:, 0])"), without_test="TrainParity"
    ),
)


@dataclass(frozen=True)
class Result:
    alarms: list[str]
    lines: list[int]  # The lines of train.py that the tool names.
    seconds: float
    notes: tuple[str, ...] = ()  # gradsleuth's notes, which may be intended and so are not alarms.


def edit(path: Path, old: str, new: str) -> int:
    """Replace the one occurrence of `old` in a file, and return the number of its line."""
    before, after = path.read_text().split(old)
    path.write_text(before + new + after)
    return before.count("\n") + 1


def python(folder: Path, *arguments: str) -> tuple[subprocess.CompletedProcess[str], float]:
    """Run Python with one thread, and return also the processor time of all its processes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return done, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def run_gradsleuth(folder: Path) -> Result:
    done, seconds = python(folder, "-m", "gradsleuth", "check", "--json", "report.json", "train.py")
    path = folder / "report.json"
    if not path.exists() or (report := json.loads(path.read_text()))["exit_status"] or report["internal_errors"]:
        raise SystemExit(f"gradsleuth did not work:\n{done.stdout}{done.stderr}")
    findings = [finding for finding in report["findings"] if finding["severity"] in ("error", "warning")]
    places = [place for finding in findings for place in (finding["location"], *finding["related"]) if place]
    lines = [place["line"] for place in places if Path(place["file"]).name == "train.py"]
    notes = tuple(finding["rule"] for finding in report["findings"] if finding["severity"] == "note")
    return Result([finding["rule"] for finding in findings], lines, seconds, notes)


def run_peer(folder: Path, tool: str) -> Result:
    """Run a peer's harness. A harness that crashes, or a peer that abstains, is never taken for a pass or an alarm."""
    done, seconds = python(folder, HARNESSES[tool])
    alarms = re.findall(r"^\s*(?:FAIL|WARN) +(?:first observed divergence in )?(\w+)", done.stdout, re.MULTILINE)
    if "InvarianceException: " in done.stderr:
        alarms.append("assert_invariance")
    elif done.returncode or not (alarms or "PASS" in done.stdout):
        raise SystemExit(f"{tool} did not work:\n{done.stdout}{done.stderr}")
    lines = re.findall(r'\btrain\.py(?::|", line )(\d+)', done.stdout + done.stderr)
    return Result(alarms, [int(line) for line in lines], seconds)


def run(tool: str, program: str, fault: Fault | None = None) -> tuple[Result, bool]:
    """Run a tool on a copy of a program, and return also whether it names the line of the fault."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(PROGRAMS / program, Path(temporary, program)))
        line = edit(folder / "train.py", *fault.change) if fault else None
        if fault and fault.plan_change:
            edit(folder / HARNESSES["TrainParity"], *fault.plan_change)
        result = run_gradsleuth(folder) if tool == GRADSLEUTH else run_peer(folder, tool)
    said = f"alarms {result.alarms}, notes {list(result.notes)}, lines {result.lines}, {result.seconds:.1f} s"
    print(f"{tool}, {f'{fault.name} (line {line})' if fault else program}: {said}", file=sys.stderr, flush=True)
    return result, line in result.lines


def harness_lines(tool: str) -> int:
    """Count the lines that are not blank in a tool's harnesses."""
    paths = PROGRAMS.glob(f"*/{HARNESSES[tool]}") if tool in HARNESSES else ()
    return sum(bool(line.strip()) for path in paths for line in path.read_text().splitlines())


def column(tool: str) -> dict[str, str]:
    """Run one tool on every fault and twin, and return its cells by the names of their rows."""
    tried = {fault: run(tool, fault.program, fault) for fault in FAULTS if fault.without_test != tool}
    twins = [run(tool, program)[0] for program in sorted({fault.program for fault in FAULTS})]
    faulty = [result for result, _ in tried.values()]
    cells = {fault.name: "no such test" for fault in FAULTS}
    for fault, (result, located) in tried.items():
        if result.alarms:
            cells[fault.name] = "found, with its line" if located else "found"
        else:
            cells[fault.name] = "only a note" if result.notes else "missed"
    return cells | {
        "Faults found": f"{sum(bool(result.alarms) for result in faulty)} of {len(FAULTS)}",
        "Faulty lines named": str(sum(located for _, located in tried.values())),
        "False alarms on the twins": f"{sum(bool(result.alarms) for result in twins)} of {len(twins)}",
        "Lines of harness, in all": str(harness_lines(tool)),
        "Median processor time of a run": f"{statistics.median(result.seconds for result in faulty + twins):.1f} s",
    }


def main() -> None:
    columns = [column(tool) for tool in TOOLS]
    print(f"| | {' | '.join(TOOLS)} |\n|---|{'---|' * len(TOOLS)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(cells[row] for cells in columns)} |")


if __name__ == "__main__":
    main()
