"""Read from git how the working tree differs from a revision. Git runs confined, since even `git diff` writes."""

import difflib
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator

from gradsleuth.confinement.layer import Scratch
from gradsleuth.facts.comparison import FileChange
from gradsleuth.launch import LaunchError

MIN_SIMILARITY = 0.5  # An untracked module is a deleted one renamed from this share of equal lines on, as in git.
MAX_UNTRACKED = 200  # This many untracked modules are examined for that.

_SUBMODULE = 0o160000
_OPTIONS = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", "--literal-pathspecs")


class Revision:
    def __init__(self, name: str, scratch: Scratch) -> None:
        if shutil.which("git") is None:
            raise LaunchError("--git needs the command git, which was not found")
        self._layer = scratch.new_layer()
        found = self._git(".", "rev-parse", "--show-toplevel", problem="--git must be run in a git repository")
        self.root = os.path.realpath(found.removesuffix("\n"))
        arguments = "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
        self.commit = self._git(self.root, *arguments, problem=f"{self.root} has no revision '{name}'").strip()
        self.tracked: set[str] = set()
        """The files of the revision."""
        self.files = [*self._changes(self.root, self.commit)]

    def _changes(self, root: str, commit: str) -> Iterator[FileChange]:
        self.tracked.update(f"{root}/{name}" for name in self._names(root, "ls-tree", "-r", "--name-only", commit))
        fields = iter(self._names(root, "diff", "--raw", "--no-abbrev", "-M", "--no-ext-diff", commit, "--"))
        entries = []
        for header in fields:
            old_mode, new_mode, old_id, _, kind = header[1:].split()
            old = next(fields)
            new, modes = next(fields) if kind[0] in "RC" else old, (int(old_mode, 8), int(new_mode, 8))
            if _SUBMODULE not in modes:
                entries.append((old if modes[0] else "", new, modes[0] or modes[1]))
            elif all(modes):
                yield from self._changes(f"{root}/{new}", old_id)
        others = self._names(root, "ls-files", "--others", "--exclude-standard")
        untracked = [each for each in others if each.endswith(".py")]
        if names := [old for old, _, _ in entries if old]:  # This writes to the layer, with git's filters applied.
            self._git(root, "checkout", commit, "--pathspec-from-file=-", "--pathspec-file-nul", given="\0".join(names))
        for old, new, mode in entries:
            before = read(self._layer.actual(f"{root}/{old}")) if old else None
            if before and old.endswith(".py") and not os.path.lexists(f"{root}/{new}"):
                new = _renamed(before, root, untracked[:MAX_UNTRACKED]) or new
            if before != (after := read(f"{root}/{new}")) or (old or new) != new:
                yield FileChange((f"{root}/{old or new}", f"{root}/{new}"), (before, after), mode)

    def _names(self, root: str, command: str, *arguments: str) -> list[str]:
        return self._git(root, command, "-z", *arguments).split("\0")[:-1]

    def _git(self, folder: str, *arguments: str, given: str = "", problem: str = "git has failed") -> str:
        command = self._layer.confine(["git", "-C", folder, *_OPTIONS, *arguments])
        done = subprocess.run(command, input=os.fsencode(given), capture_output=True)
        if done.returncode:
            error = done.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("fatal: ")
            raise LaunchError(f"{problem} ({error})" if error else problem)
        return os.fsdecode(done.stdout)


def read(path: str) -> bytes | None:
    """Return a file's content or a link's target, as git keeps them, or None if there is neither."""
    try:
        mode = os.lstat(path).st_mode
        if not stat.S_ISREG(mode):
            return os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else None
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from error


def _renamed(content: bytes, root: str, untracked: list[str]) -> str | None:
    """Return the untracked file that a deleted one has become. Git knows of a rename only once it is staged."""
    others = {name: (read(f"{root}/{name}") or b"").splitlines() for name in untracked}
    ratios = {name: difflib.SequenceMatcher(None, content.splitlines(), others[name]).quick_ratio() for name in others}
    return max((name for name in ratios if ratios[name] >= MIN_SIMILARITY), key=ratios.__getitem__, default=None)
