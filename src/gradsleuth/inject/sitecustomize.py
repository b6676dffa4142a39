"""Python runs this at start-up in every process under `gradsleuth run`. It starts a watcher when torch is imported.

The process may run another Python than ours, and need not have gradsleuth installed. The package is therefore not
imported until torch is, and this file uses only syntax that old versions of Python accept.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(_HERE)
_SETTINGS = "GRADSLEUTH_SETTINGS"
_GUARD = "GRADSLEUTH_GUARD"


def _load(name: str, path: str, *, register: bool) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {path}")
    module = importlib.util.module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def load_package() -> None:
    if "gradsleuth" not in sys.modules:
        _load("gradsleuth", os.path.join(_PACKAGE, "__init__.py"), register=True)


def _on_torch_imported(imported: bool, settings: str) -> None:
    if not imported:
        return
    try:
        load_package()
        import json

        importlib.import_module(json.loads(settings)["entry"]).start(settings)
    except Exception as error:  # noqa: BLE001 - the program must run on, unwatched
        _record_failure(settings, error)


def _record_failure(settings: str, error: Exception) -> None:
    """Write the error to the record without using the package, which may be what failed to load."""
    import json
    import traceback

    message = f"{type(error).__name__}: {error}"
    entry = {
        "kind": "internal_error",
        "part": "start-up",
        "message": message,
        "traceback": traceback.format_exc(),
    }
    try:
        path = os.path.join(json.loads(settings)["folder"], f"process-{os.getpid()}.jsonl")
        with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps(entry) + "\n")
    except OSError:
        print(f"gradsleuth: this process is not watched: {message}", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which this file hides."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _guard_trackers(imports: ModuleType) -> None:
    """Under `gradsleuth check`, keep the process from writing to a web service, whether or not it imports torch."""
    path = os.path.join(_PACKAGE, "confinement", "trackers.py")
    patches = _load("gradsleuth.confinement.trackers", path, register=False).patches()
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            imports.ImportHook(name, lambda imported, name=name: imported and patches[name](sys.modules[name]))


def _install() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    settings = os.environ.get(_SETTINGS)
    if settings:
        path = os.path.join(_PACKAGE, "capture", "core", "imports.py")
        imports = _load("gradsleuth.capture.core.imports", path, register=False)
        imports.ImportHook("torch", lambda imported: _on_torch_imported(imported, settings))
        if os.environ.get(_GUARD):
            _guard_trackers(imports)
    _run_hidden_sitecustomize()


if __name__ == "sitecustomize":
    _install()
