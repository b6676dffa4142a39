"""Give the same faults of a resume to `gradsleuth check`, TrainParity and ckpt-chaos. docs/figures.md has the table."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = Path(__file__).parent / "peers" / "resumable"
# Each variant replaces one piece of the correct program.
VARIANTS = {
    "Correct": ("", ""),
    "Correct, with other shuffling": ('torch.set_rng_state(state["random"])', "torch.manual_seed(state['epoch'])"),
    "The optimizer is not loaded": ('optimizer.load_state_dict(state["optimizer"])', "pass"),
    "The scheduler is not loaded": ('scheduler.load_state_dict(state["scheduler"])', "pass"),
    "The average is not loaded": ('average.load_state_dict(state["average"])', "pass"),
    "The split has no fixed seed": ("Generator().manual_seed(0)", "Generator().manual_seed(os.getpid())"),
    "The checkpoint is written in place": ('draft = path + ".tmp"', "draft = path"),
}


def output(folder: Path, *arguments: str) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def gradsleuth(folder: Path) -> str:
    output(folder, "-m", "gradsleuth", "check", "--select=checkpoint", "--json=report.json", "train.py", "out", "4")
    findings = json.loads((folder / "report.json").read_text())["findings"]
    return "; ".join(f"{each['severity']}: {each['message']}" for each in findings) or "silent"


def trainparity(folder: Path) -> str:
    return output(folder, "with_trainparity.py").split()[-1]


def ckpt_chaos(folder: Path) -> str:
    options = ["--result-file={out}/result.txt", "--max-points=4"]
    text = output(folder, "-m", "ckpt_chaos", "run", *options, "--", sys.executable, "train.py", "{out}", "3")
    return ", ".join(re.findall(r"\b[A-Z_]{4,}: \d+", text)) + ("; two plain runs differ" * ("differ" in text))


def main() -> None:
    for name, (old, new) in VARIANTS.items():
        print(name, flush=True)
        for tool in (gradsleuth, trainparity, ckpt_chaos):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(shutil.copytree(PROGRAM, Path(scratch, "program")))
                (folder / "train.py").write_text((PROGRAM / "train.py").read_text().replace(old, new, 1))
                print(f"  {tool.__name__}: {tool(folder)}", flush=True)


if __name__ == "__main__":
    main()
