"""Perform the experiments on checkpoints on a small program, with a fork of this process for each start."""

import gc
import os
import runpy
import shutil
import signal
import sys
import textwrap
import time
import traceback
import types
import warnings

import torch
import torch._dynamo  # The first optimizer of each fork would import this again.
from programs import IMPORTS, PRELUDE, port

from gradsleuth.drills.runner import Drills
from gradsleuth.facts.findings import CopyChanges
from gradsleuth.facts.restarts import SavesSeen
from gradsleuth.interventions.restarts import starts
from gradsleuth.launch.restarts import Restarted
from gradsleuth.record import notes, writer
from gradsleuth.record.reader import Reader
from gradsleuth.record.state import Process, Record
from gradsleuth.rules import catalogue

NAMES = [name for name, entry in catalogue.experiments().items() if entry.restarts]


class ForkedRestarts:
    """Stands in for `Restarts`, with a plain folder in place of a layer."""

    obstacle, record = "", Record()

    def __init__(self, folder, program, ranks):
        self.folder, self.record_folder, self.work, self.copy = (
            folder / each for each in ("notes", "record", "work", "copy")
        )
        for each in (self.folder, self.record_folder, self.work):
            each.mkdir()
        self.program, self.ranks, self.starts = program, ranks, 0

    def start(self, plan, arguments=()):
        self.starts += 1
        notes.write(self.folder / notes.PLAN_FILE, plan)
        (error_file := self.folder / "error").write_text("")
        children, failed, free_port = set(), False, port()
        for rank in range(self.ranks):
            if not (child := os.fork()):
                group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port, "RANK": rank, "WORLD_SIZE": self.ranks}
                group |= {"GLOO_SOCKET_IFNAME": "lo"}
                os.environ.update({name: str(value) for name, value in group.items() if self.ranks > 1})
                self._run(arguments, error_file)
            children.add(child)
        while children:
            for child, status in [os.waitpid(each, os.WNOHANG) for each in children]:
                children.discard(child)
                failed = failed or bool(status)
            for child in children if failed else ():
                os.kill(child, signal.SIGKILL)
            if (request := notes.request_file(self.folder)).exists():
                shutil.rmtree(self.copy, ignore_errors=True)
                shutil.copytree(self.work, self.copy)
                request.unlink()
            time.sleep(0.005)
        if self.copy.exists():
            shutil.rmtree(self.work)
            self.copy.rename(self.work)
        return Restarted((error_file.read_text() or "a signal") if failed else "", "")

    def _run(self, arguments, error_file):
        status = 1
        try:
            gc.freeze()
            os.chdir(self.work)
            signal.alarm(100)
            torch.set_num_threads(1)
            warnings.simplefilter("ignore")
            sys.argv[1:] = arguments
            recorder = starts.begin(self.folder)
            self.program()
            recorder.write_at_exit()
            status = 0
        except BaseException:  # noqa: BLE001 - the parent reports it
            error_file.write_text(traceback.format_exc().splitlines()[-1])
        finally:
            os._exit(status)

    def files(self, since):
        paths = sorted((each for each in self.work.rglob("*") if each.is_file()), key=lambda each: each.stat().st_mtime)
        return {str(each): each.stat().st_size for each in paths if each.stat().st_mtime >= since}


def drilled(folder, code, *arguments, program=None, file=None, hastens=False, is_far=False, only=NAMES, ranks=1):
    """Return the `findings`, the `coverage`, the `table` by its parts, and the number of `starts`."""
    if program is None:
        file = folder / "train.py"
        text = IMPORTS + PRELUDE + textwrap.dedent(code)
        file.write_text(text)
        program = lambda: runpy.run_path(str(file), run_name="__main__")  # noqa: E731
    restarts = ForkedRestarts(folder, program, ranks)
    restarts.record = Record(
        processes=[Process(changes=CopyChanges(epochs_cut_after=0 if hastens else None, stopped=is_far))]
    )
    notes.write(notes.own_file(restarts.folder, notes.SAVES_SEEN), SavesSeen([] if is_far else [1], [str(file)]))
    writer.begin_run(restarts.record_folder, [], [], [])
    writer.plan_experiments(restarts.record_folder, only, [])
    Drills(restarts, only, arguments).run()
    record = Reader(restarts.record_folder).read()
    assert not record.internal_errors, record.internal_errors[0].traceback
    table = {each.part: each.status for each in record.resume.parts} if record.resume else {}
    return types.SimpleNamespace(
        findings=record.findings, coverage=record.coverage, table=table, starts=restarts.starts, record=record
    )
