"""Measure what watching costs one rank as the job grows, and what merging the records of many ranks costs.

python benchmarks/ranks.py [cost] [merge]

The ranks are forked gloo processes on 127.0.0.1. Times are CPU times, so that ranks may outnumber cores.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from gradsleuth.facts.findings import Finding, Place, RuleCoverage, Severity, Status, Summary
from gradsleuth.record import writer
from gradsleuth.rules import catalogue

WORLDS = (2, 4, 8)
STEPS = 32
MACHINES, RANKS_PER_MACHINE = 128, 8
STATUSES = 150  # One rank's record has this many status entries, about as many as a run of six hours writes.
FINDINGS = 10


def train(rank: int, world: int) -> float:
    """Train a small model, and return the CPU time that this thread took."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(model) if world > 1 else model
    optimizer, data = torch.optim.Adam(model.parameters()), torch.Generator().manual_seed(rank)
    start = time.thread_time()
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.randn(16, 32, generator=data)).square().mean().backward()
        optimizer.step()
    return time.thread_time() - start


def one_rank(rank: int, world: int, port: int, results: multiprocessing.Queue) -> None:
    import torch.distributed as dist

    import gradsleuth
    from gradsleuth.capture.distributed.store import StoreClient

    moved, fetch, put = [0], StoreClient.fetch, StoreClient.put

    def counted(texts: dict[str, str]) -> dict[str, str]:
        moved[0] += sum(len(text) for key, text in texts.items() if key.startswith("snapshot"))
        return texts

    StoreClient.fetch = lambda self, keys: counted(fetch(self, keys))
    StoreClient.put = lambda self, key, text: put(self, key, counted({key: text})[key])
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    plain = train(rank, world)
    with gradsleuth.watch(quiet=True, select="distributed", deep=False) as run:
        watched = train(rank, world)
        (thread,) = (each for each in threading.enumerate() if each.name == "gradsleuth")
        background = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    assert not run.internal_errors
    dist.barrier()
    results.put((watched - plain, background, moved[0]))


def cost() -> None:
    import gradsleuth

    with gradsleuth.watch(quiet=True, select="distributed", deep=False):
        train(0, 1)  # This makes the forked ranks inherit every import.
    gc.freeze()  # Otherwise a rank's first garbage collection copies all of the parent's memory.
    context = multiprocessing.get_context("fork")
    print("ranks  added to training, median  store thread, most  snapshots moved, most")
    for world in WORLDS:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        results = context.Queue()
        ranks = [context.Process(target=one_rank, args=(rank, world, port, results)) for rank in range(world)]
        for rank in ranks:
            rank.start()
        added, background, moved = zip(*(results.get(timeout=600) for _ in ranks), strict=True)
        for rank in ranks:
            rank.join()
        print(f"{world:5}  {statistics.median(added):23.2f} s  {max(background):16.3f} s  {max(moved) / 1024:18.0f} kB")


def generate(parent: Path) -> list[Path]:
    rules, world = list(catalogue.rules()), MACHINES * RANKS_PER_MACHINE
    findings = [
        Finding(rule, Severity.WARNING, "message " * 10, "fix " * 20, 3, rule, Place("train.py", 10, "", "step()"))
        for rule in rules[:FINDINGS]
    ]
    unchecked = [RuleCoverage(rule, Status.NOT_CHECKED, "needs more steps than this run has") for rule in rules[-3:]]
    folders = [parent / f"machine-{machine}" for machine in range(MACHINES)]
    for machine, folder in enumerate(folders):
        folder.mkdir()
        writer.begin_run(folder, ["torchrun", "train.py"], rules, [])
        for rank in range(machine * RANKS_PER_MACHINE, (machine + 1) * RANKS_PER_MACHINE):
            process = writer.Writer(folder)
            process.rank(rank, world)
            process.findings(findings)
            process.status(Summary(1, 1, first_loss=2.0, last_loss=1.0), unchecked)
        for path in folder.glob("process-*"):
            status = path.read_text().splitlines(keepends=True)[-1]
            with path.open("a") as file:
                file.write(status * (STATUSES - 1))
        writer.end_run(folder, 0)
    return folders


def merge() -> None:
    with tempfile.TemporaryDirectory() as parent:
        folders = generate(Path(parent))
        size = sum(path.stat().st_size for path in Path(parent).rglob("*.jsonl"))
        command = [sys.executable, "-m", "gradsleuth", "report", *folders, "--json", Path(parent, "report.json")]
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        print(
            f"merged {MACHINES * RANKS_PER_MACHINE} ranks, {size / 2**20:.0f} MB: {time.perf_counter() - start:.1f} s, "
            f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB at the peak"
        )


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    for part in (merge, cost):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
