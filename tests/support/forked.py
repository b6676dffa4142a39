"""Run functions in children that are forked from a server which has imported torch, to save seconds for each."""

import gc
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import torch

TIMEOUT_SECONDS = 900
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])


def in_children(function, arguments):
    """Return `function(*each)` for each of `arguments`. The children run at once, and share an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        children = [
            _SERVER.Process(target=_call, args=(folder, number, function, each))
            for number, each in enumerate(arguments)
        ]
        for child in children:
            child.start()
        try:
            for child in children:
                child.join(TIMEOUT_SECONDS)
        finally:
            for child in children:
                child.kill()
        assert all(child.exitcode == 0 for child in children), Path(folder, "output").read_text()
        return [pickle.loads(Path(folder, f"result-{number}").read_bytes()) for number in range(len(children))]


def _call(folder, number, function, arguments):
    gc.freeze()  # The garbage collector would walk all that the server has imported, and so copy its pages.
    os.chdir(folder)
    with open("output", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # The classes of a program in a string cannot be pickled.
    Path(f"result-{number}").write_bytes(pickle.dumps(function(*arguments)))
