"""Print the time and the peak memory of a LoRA fine-tune, by itself and under `gradsleuth check`.

The model is downloaded on the first run. Peak memory is the largest resident size of any one process.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = str(Path(__file__).with_name("lora_finetune.py").absolute())
PLAIN_STEPS = 4  # More steps could only raise the plain peak, and so flatter the ratio.


def measure(label: str, arguments: list[str], folder: str, *, quiet: bool) -> int:
    """Run Python with these arguments, print what it cost, and return its peak memory in bytes."""
    started = time.monotonic()
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL if quiet else None)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{label}: the program failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds, processor = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    print(f"{label}: {seconds:.0f} s, {processor:.0f} s of processor time, peak {peak / 2**20:.0f} MiB", flush=True)
    return peak


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = measure(f"plain, {PLAIN_STEPS} steps", [PROGRAM, str(PLAIN_STEPS)], folder, quiet=True)
        checked = measure(
            "gradsleuth check", ["-m", "gradsleuth", "check", *sys.argv[1:], PROGRAM], folder, quiet=False
        )
    print(f"gradsleuth check needs {checked / plain:.2f} times the plain peak memory")


if __name__ == "__main__":
    main()
