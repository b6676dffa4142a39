"""Scratch layers, which take whatever a confined command writes, and are deleted when gradsleuth ends."""

import contextlib
import getpass
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from gradsleuth.confinement import cleanup, trackers
from gradsleuth.confinement.mirror import Mirror

MIN_FREE_BYTES = 16 << 20  # A scratch disk with less room than this has probably failed a write.
MAX_REFUSALS = 5  # More would not fit in a message.
_SHARED_MEMORY = "/dev/shm"
_SUPERVISOR = (
    "import sys; sys.path.append(sys.argv[1]); from gradsleuth.confinement.supervisor import main; main(*sys.argv[2:])"
)


class Layer:
    """What the program has written. A command that is started on the same layer again finds it all there."""

    def __init__(self, folder: str, shared_memory: str, scratch: "Scratch") -> None:
        self._folder, self._scratch, self._refusals = folder, scratch, os.path.join(folder, "refusals")
        self._roots = {"": os.path.join(folder, "files"), _SHARED_MEMORY: shared_memory}
        self.variables: dict[str, str] = {}
        """Further variables for the environment of a command on this layer."""
        os.mkdir(folder)
        Path(self._refusals).touch()

    def confine(self, command: list[str]) -> list[str]:
        """Return a command that runs `command` on this layer."""
        if self._scratch.failure:
            return command
        real = [self._refusals, *self._scratch.real]
        layer = json.dumps(
            {"roots": self._roots, "real": real, "refusals": self._refusals, "may_leave": self._scratch.may_leave}
        )
        return [sys.executable, "-I", "-S", "-B", "-c", _SUPERVISOR, str(Path(__file__).parents[2]), layer, *command]

    def environment(self) -> dict[str, str]:
        """Return the variables that the command needs."""
        guard = json.dumps({"refusals": self._refusals, "hosts": self._scratch.hosts})
        return {
            **trackers.offline_settings(),
            trackers.VARIABLE: guard,
            "PYTHONDONTWRITEBYTECODE": "1",
            **self.variables,
        }

    def refusals(self) -> list[str]:
        """Return what the program was kept from doing. If it has failed, the cause may be here and not in its code."""
        refused = list(dict.fromkeys(Path(self._refusals).read_text(errors="replace").splitlines()))
        if shutil.disk_usage(self._folder).free < MIN_FREE_BYTES:
            refused.insert(0, f"writing more than fits in {tempfile.gettempdir()} (set TMPDIR to a larger disk)")
        return refused[:MAX_REFUSALS]

    def written(self, since: float) -> dict[str, int]:
        """Return the size of each file that the program has written since a time, oldest first, without its caches."""
        mirror, caches = Mirror(self._roots), tuple(f"{cache}/" for cache in _caches())
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(self._roots[""]) for name in names)
        files = sorted(((os.lstat(path), mirror.shown(path)) for path in paths), key=lambda file: file[0].st_mtime)
        recent = (file for file in files if stat.S_ISREG(file[0].st_mode) and file[0].st_mtime >= since)
        return {name: status.st_size for status, name in recent if not name.startswith(caches)}

    def copy_from(self, other: "Layer") -> None:
        """Make this layer hold what another holds now. Caches are left out, since `take_caches` moves them."""
        theirs = Mirror(other._roots)
        caches = {theirs.find(cache).actual for cache in _caches()}

        def copy(source: str, target: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # A dataloader's workers go on creating and deleting files.
                mode = os.lstat(source).st_mode
                if stat.S_ISDIR(mode) and source not in caches:
                    os.mkdir(target)
                    for name in os.listdir(source):
                        copy(os.path.join(source, name), os.path.join(target, name))
                    shutil.copystat(source, target)
                elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                    shutil.copy2(source, target, follow_symlinks=False)

        self.delete()
        for path, root in self._roots.items():
            copy(other._roots[path], root)

    def delete(self) -> None:
        """Free the room that the layer takes."""
        for root in self._roots.values():
            cleanup.delete(root)

    def hide(self, folders: Iterable[str]) -> None:
        """Take folders out of the listings of their parents."""
        mirror = Mirror(self._roots)
        for folder in folders:
            shutil.rmtree(mirror.to_remove(mirror.find(folder)))  # This deletes only placeholders.

    def actual(self, path: str) -> str:
        """Return where the file or link is that the program finds at this path."""
        return Mirror(self._roots).find(path, follow=False).actual

    def put(self, path: str, content: bytes | None, mode: int) -> None:
        """Make the program find this content at a path, or nothing. For a symbolic link, the content is its target."""
        mirror = Mirror(self._roots)
        _create_parents(mirror, path)
        Path(entry := mirror.to_remove(mirror.find(path, follow=False))).unlink(missing_ok=True)
        if content is not None and stat.S_ISLNK(mode):
            os.symlink(content, entry)
        elif content is not None:
            Path(entry).write_bytes(content)
            os.chmod(entry, stat.S_IMODE(mode))
            # Python would take the real file's cached bytecode for this one's, if their sizes and seconds were equal.
            os.utime(entry, (time.time(), time.time() + 2))

    def take_caches(self, earlier: "Layer") -> None:
        """Move here what was downloaded or compiled on an earlier layer."""
        theirs, ours = Mirror(earlier._roots), Mirror(self._roots)
        for cache in _caches():
            place = theirs.find(cache)
            if not theirs.holds(place.actual) or not os.path.isdir(place.actual):
                continue
            with contextlib.suppress(OSError):  # The program then fills this cache again.
                _create_parents(ours, place.path)
                shutil.rmtree(entry := ours.to_remove(ours.find(place.path)), ignore_errors=True)
                os.rename(place.actual, entry)


class Scratch:
    """The layers of one `gradsleuth check`. Close it to delete them."""

    def __init__(self, hosts: Iterable[str] = (), *, may_leave: bool = False) -> None:
        """`hosts` may be sent any request. `may_leave` allows commands such as ssh, whose work cannot be confined."""
        self.hosts, self.may_leave = list(hosts), may_leave
        self.real = [os.path.realpath(cache) for cache in [_default_inductor_cache()] if os.path.isdir(cache)]
        """Writes to these folders are real."""
        parents = [tempfile.gettempdir(), *filter(lambda each: os.access(each, os.W_OK), [_SHARED_MEMORY])]
        self._folders = cleanup.TemporaryFolders(parents)
        self._hidden = list(self._folders.paths)
        self._layers: list[Layer] = []
        self.failure = "" if sys.platform == "linux" else "only Linux can keep the program from changing your files"
        """This says why no write can be redirected on this machine, if that is so."""
        self.failure = self.failure or self._try_out()

    def keep(self, folder: Path) -> None:
        """Let the program really write to a folder. No listing shows it, so a program that tidies up spares it."""
        self.real.append(os.path.realpath(folder))
        self._hidden.append(self.real[-1])

    def shared_folder(self) -> Path:
        """Return a folder that we and the program can both write to, and that is deleted with the layers."""
        folder = Path(tempfile.mkdtemp(dir=self._folders.paths[0]))
        self.real.append(str(folder))
        return folder

    def new_layer(self, *, takes_caches: bool = True) -> Layer:
        """Return a layer on which the program finds only the user's own files, and the caches of the last layer."""
        paths, name = self._folders.paths, str(len(self._layers))
        layer = Layer(os.path.join(paths[0], name), os.path.join(paths[-1], f"{name}-shm"), self)
        if not self.failure:
            layer.hide(self._hidden)
            if self._layers and takes_caches:
                layer.take_caches(self._layers[-1])
        self._layers.append(layer)
        return layer

    def close(self) -> None:
        self._folders.close()

    def _try_out(self) -> str:
        file = Path(f"{self._folders.paths[0]}.trial")
        command = self.new_layer().confine(["/bin/sh", "-c", ': > "$0" && test -f "$0"', str(file)])
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if not done.returncode and not file.exists():
            return ""
        file.unlink(missing_ok=True)
        reason = done.stderr.strip().rpartition("\n")[2] or "a trial failed"
        return f"this machine does not let gradsleuth keep the program from changing your files ({reason})"


def _create_parents(mirror: Mirror, path: str) -> None:
    for folder in reversed(Path(path).parents):
        if not os.path.isdir((missing := mirror.find(str(folder))).actual):
            os.mkdir(mirror.to_create(missing))


def _default_inductor_cache() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError, ImportError):  # A container may run as a user who has no name.
        user = f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def _caches() -> list[str]:
    """Return the folders that hold only downloads and compiled code, and so no checkpoint to resume from."""
    setting = os.environ.get
    common = setting("XDG_CACHE_HOME", "~/.cache")
    hub, torch = setting("HF_HOME", f"{common}/huggingface"), setting("TORCH_HOME", f"{common}/torch")
    defaults = {
        "HF_HUB_CACHE": f"{hub}/hub",
        "HF_DATASETS_CACHE": f"{hub}/datasets",
        "HF_MODULES_CACHE": f"{hub}/modules",
        "TORCH_EXTENSIONS_DIR": f"{common}/torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": _default_inductor_cache(),
        "TRITON_CACHE_DIR": "~/.triton",
    }
    folders = [f"{torch}/hub", *(setting(name) or default for name, default in defaults.items())]
    paths = (os.path.realpath(os.path.expanduser(folder)) for folder in folders)
    return [path for path in paths if not Path.cwd().is_relative_to(path)]
