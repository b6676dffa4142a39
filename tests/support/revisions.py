"""Compare two versions of a project as `gradsleuth compare --git` does, but in forks and with no confinement."""

import atexit
import dataclasses
import importlib
import linecache
import os
import runpy
import sys
import tempfile
import traceback
import types
from pathlib import Path

from forked import in_children

from gradsleuth.comparison.search import Search
from gradsleuth.facts.comparison import FileChange
from gradsleuth.launch import streams, watched
from gradsleuth.launch.copies import Ended
from gradsleuth.launch.versions import Versions


def searched(folder, old, new, constants=None):
    """Return the comparison of two dicts of files, which each have a train.py. `constants` go to `short_run`."""
    return in_children(_search, [(folder, old, new, constants or {})])[0]


def _search(folder, old, new, constants):
    importlib.import_module("gradsleuth.interventions.versions.scheduled")
    vars(sys.modules["gradsleuth.interventions.short_run"]).update(constants)
    (project := folder / "project").mkdir(parents=True)
    earlier = os.getcwd()
    os.chdir(project)
    paths = {name: str(project.resolve() / name) for name in {**old, **new}}
    files = [
        FileChange((path, path), tuple(each[name].encode() if name in each else None for each in (old, new)))
        for name, path in paths.items()
        if old.get(name) != new.get(name)
    ]
    scratch = types.SimpleNamespace(shared_folder=lambda: Path(tempfile.mkdtemp(dir=folder)))
    program = _Forked(["python", "train.py"], 600, 600, lambda *_: None, scratch, lambda: None)
    program.tree = {path: new[name].encode() if name in new else None for name, path in paths.items()}
    result = Search(program, files, ("old", "new")).run()
    os.chdir(earlier)
    return result


class _Forked(Versions):
    def _run(self, copy, files):
        for path, content in (self.tree | {path: content for path, content, _ in files}).items():
            Path(path).unlink(missing_ok=True) if content is None else Path(path).write_bytes(content)
        with tempfile.TemporaryFile() as output:
            if not (child := os.fork()):
                _train(dataclasses.replace(copy.settings, folder=str(copy.folder)), output.fileno())
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return Ended(watched.Finished(status, None, {}, streams.tail(output)), "")


def _train(settings, output):
    status, sys.dont_write_bytecode = 0, True
    try:
        os.dup2(output, 1), os.dup2(output, 2)
        atexit._clear()
        linecache.clearcache()
        sys.path.insert(0, os.getcwd())
        sys.modules[settings.entry].start(settings.encode())
        scope = runpy.run_path(os.path.abspath("train.py"), run_name="__main__")  # noqa: F841 - it keeps the model
    except SystemExit:
        pass
    except BaseException:  # noqa: BLE001 - the fork must never return to the tests
        traceback.print_exc()
        status = 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(status)
