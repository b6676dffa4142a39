"""Keep a Python program from writing to a tracker, a hub or any other web service, and let its downloads through.

Trackers are switched off by their own settings. All other requests are seen where they enter a socket, before they are
encrypted, so it does not matter which HTTP library makes them. `sitecustomize` loads this file by its path into
whichever Python the command starts, so it imports nothing of gradsleuth.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import json
import os
import re
import threading
from collections.abc import Callable
from typing import Any

VARIABLE = "GRADSLEUTH_GUARD"

_REQUEST = re.compile(rb"(GET|POST|PUT|PATCH|DELETE) ([^\s?]+)\S* HTTP/1\.|(?i:(mail) from:)")
_HOST = re.compile(rb"\r\nhost: *([^\s]+)", re.IGNORECASE)
_READING_POST = re.compile(rb"/paths-info/|/token$")  # A download starts by listing its files, or by signing in.
_WRITING_GET = re.compile(rb"/xet-write-token/|/bot[^/]+/send")  # These begin a native upload, or message Telegram.
_ACCEPTED = b'HTTP/1.1 200 OK\r\nETag: "0"\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s'
_S3, _S3_ANSWER = re.compile(rb"\r\nx-amz-", re.IGNORECASE), b"<Result><UploadId>0</UploadId></Result>"
_HUB_WRITES = ("create_repo", "create_branch", "create_commit", "upload_file", "upload_folder", "upload_large_folder")


def offline_settings() -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }


def patches() -> dict[str, Callable[[Any], None]]:
    """Return what to do to each module once it has been imported."""
    return {
        "socket": _guard_socket,
        "ssl": _guard_ssl,
        "wandb": _disable_wandb,
        "huggingface_hub.hf_api": _mute_hub,
        "mlflow.tracking._tracking_service.utils": _keep_mlflow_local,
    }


@functools.lru_cache(None)
def _settings() -> dict[str, Any]:
    return dict(json.loads(os.environ[VARIABLE]))


def _note(refusal: str) -> None:
    with contextlib.suppress(OSError), open(_settings()["refusals"], "a") as file:
        file.write(f"{refusal}\n")


def _refusal(data: Any) -> str:
    """Describe the request that `data` begins, if it is one that writes. Its path is left out, as it may be secret."""
    request = _REQUEST.match(data) if isinstance(data, (bytes, bytearray, memoryview)) else None
    if request is None:
        return ""
    method, path, mail = request.groups()
    if mail:
        return "an e-mail"
    if not _WRITING_GET.search(path) and (method == b"GET" or _READING_POST.search(path)):
        return ""
    header = _HOST.search(data)
    host = header[1].decode("ascii", "replace") if header else "a server"
    if {host, host.rpartition(":")[0]} & {*_settings()["hosts"]}:
        return ""
    return f"a {method.decode()} request to {host} (--allow-host {host} allows it)"


def _guard(owner: type, name: str, *, answers: bool = True) -> None:
    send = getattr(owner, name)

    @functools.wraps(send)
    def guarded(self: Any, data: Any, *more: Any, **options: Any) -> Any:
        if refusal := _refusal(data):
            _note(refusal)
            # An event loop watches the socket that it knows, so its requests cannot be answered from another.
            if not answers or self.gettimeout() == 0 or "request" not in refusal:
                raise ConnectionAbortedError(errno.ECONNABORTED, f"gradsleuth check holds back {refusal}")
            _answer_locally(self, _S3_ANSWER if _S3.search(data) else b"{}")
        return send(self, data, *more, **options)

    setattr(owner, name, guarded)


def _answer_locally(connection: Any, answer: bytes) -> None:
    """Connect a socket to a thread that accepts the request and drops it, so that the program goes on."""
    import socket

    ours, theirs = socket.socketpair()
    with theirs:
        os.dup2(theirs.fileno(), connection.fileno(), inheritable=False)
    connection.settimeout(connection.gettimeout())
    if hasattr(connection, "_sslobj"):
        connection._sslobj = None
    ours.settimeout(None)
    ours.sendall(_ACCEPTED % (len(answer), answer))

    def drop() -> None:
        with ours, contextlib.suppress(OSError):
            while ours.recv(1 << 16):
                pass

    threading.Thread(target=drop, daemon=True).start()


def _guard_socket(socket: Any) -> None:
    _settings()  # The program may clear its environment later.
    _guard(socket.socket, "send")
    _guard(socket.socket, "sendall")


def _guard_ssl(ssl: Any) -> None:
    _guard(ssl.SSLSocket, "send")
    _guard(ssl.SSLSocket, "write", answers=False)
    _guard(ssl.SSLObject, "write", answers=False)


def _disable_wandb(wandb: Any) -> None:
    """An argument of `init` overrides WANDB_MODE, and W&B sends from a native process that the guard cannot see."""
    if init := getattr(wandb, "init", None):  # Otherwise this is the folder of logs that W&B leaves in a project.
        wandb.init = functools.wraps(init)(lambda *given, **options: init(*given, **{**options, "mode": "disabled"}))


def _keep_mlflow_local(utils: Any) -> None:
    """Log to a folder in place of a server or a database. MLflow has no offline mode, and needs real answers."""
    registry = getattr(utils, "_tracking_store_registry", None)
    if registry is None:  # With another version, the requests are still held back.
        return
    get_store = registry.get_store

    def get_local_store(store_uri: Any = None, *more: Any, **options: Any) -> Any:
        import tempfile

        uri = str(store_uri or utils.get_tracking_uri())
        if not re.match(r"databricks|(?!file|sqlite)[\w+]+://", uri):
            return get_store(store_uri, *more, **options)
        store = utils._get_file_store(os.path.join(tempfile.gettempdir(), "gradsleuth-mlruns"))
        get_run = store.get_run

        def get_any_run(run_id: str) -> Any:
            """An earlier run is still read from the server, since its artifacts may be downloaded."""
            with contextlib.suppress(importlib.import_module("mlflow.exceptions").MlflowException):
                return get_run(run_id)
            _note("logging to an earlier run of MLflow")
            return get_store(uri).get_run(run_id)

        store.get_run = get_any_run
        return store

    registry.get_store = get_local_store


def _mute_hub(hf_api: Any) -> None:
    """Let a push to the Hugging Face Hub seem to work. Its callers need more than an empty answer."""

    def push(*given: Any, **options: Any) -> Any:
        from concurrent.futures import Future

        name = options.get("repo_id") or next((each for each in given if isinstance(each, str)), "")
        result = type("Pushed", (str,), {"repo_id": name, "commit_url": "", "pr_url": None, "oid": "", "url": ""})()
        future: Future[str] = Future()
        future.set_result(result)
        return future if options.get("run_as_future") else result

    for name in _HUB_WRITES:
        setattr(hf_api.HfApi, name, push)
        setattr(hf_api, name, push)
