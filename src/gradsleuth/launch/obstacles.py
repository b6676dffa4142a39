"""Find what in a command, or in a script that it names, can keep gradsleuth out of the Python that trains."""

import contextlib
import os
import re
from collections.abc import Iterator

MAX_BYTES = 1 << 18  # A launch script is far shorter than this, so no more of a file is read.
MAX_FILES = 16  # A command may name any number of data files after its scripts.

_GAP = r"""[\s"',]+"""  # This separates the words of a command, in a shell script or in a Python list.
_KEEP_VARIABLES = "pass on PYTHONPATH and the variables that start with GRADSLEUTH_"
_OBSTACLES = {
    rf"(python[\d.]*|sys\.executable){_GAP}(-\w+{_GAP})*-[bBdOPqsuv]*[IES]": (
        "starts Python with -I, -E or -S, which keeps gradsleuth out; leave out that option"
    ),
    rf"\benv{_GAP}(-i|--ignore-environment)\b|\bsudo\s(?!-E)|--export=NONE|[(,]\s*env=(\{{|dict\()(?!.*environ)": (
        f"clears the environment, which keeps gradsleuth out; {_KEEP_VARIABLES}"
    ),
    rf"\b(docker|podman|singularity|apptainer){_GAP}(compose|run|exec)\b|(^|[;&|])\s*(ssh|sbatch|qsub|bsub)\s": (
        "starts a program in a container or on another machine; put `gradsleuth run` in the command there"
    ),
    r"""\bPYTHONPATH["'\]]*\s*[=:](?![-+]|.*PYTHONPATH)|\b(unset|-u) PYTHONPATH""": (
        "replaces PYTHONPATH, which keeps gradsleuth out of a Python that lacks it; "
        "install gradsleuth there, or append the old $PYTHONPATH"
    ),
}


def find(command: list[str]) -> str | None:
    """Return the first obstacle in words. Text can mislead, so this only explains a run that showed no training."""
    lines = [*_lines(command)]
    for pattern, words in _OBSTACLES.items():
        if place := next((place for place, line in lines if re.search(pattern, line)), None):
            return f"{place} {words}"
    return None


def _lines(command: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the command, and each line of the text files that it names, with its place and without its comment."""
    yield "the command", " ".join(command)
    yield from (("the command", line) for word in command for line in word.splitlines())
    words = dict.fromkeys(part for word in command for part in (word, *re.split(r"[\s;&|]+", word)))
    for path in [*filter(os.path.isfile, words)][:MAX_FILES]:
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            text = file.read(MAX_BYTES)
            for number, line in enumerate([] if "\0" in text else text.split("\n"), 1):
                yield f"{path}:{number}", re.split(r"(?:^|\s)#(?!!)", line)[0]
