"""Record small programs in this process, as `gradsleuth run` would, and compare the records."""

import warnings

import torch
from programs import execute

from gradsleuth.comparison import runs
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record import folders, writer
from gradsleuth.reports import comparison, text
from gradsleuth.watcher.watcher import Watcher


def record(parent, code, rules=(), **options):
    """Run the code under a watcher, and return the run's folder."""
    folder = folders.create(parent)
    writer.begin_run(folder, ["python", "train.py"], rules, [])
    watcher = Watcher(Settings(rules, str(folder), **options), writer.Writer(folder))
    watcher.start()
    scope = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scope = execute(code)
    finally:
        watcher.finish(Ending.COMPLETED)
        scope.clear()
        torch.set_num_threads(1)
    assert not watcher.writer.process.internal_errors, watcher.writer.process.internal_errors[0].traceback
    return folder


def compared(parent, first, second, **options):
    return runs.compare(record(parent, first, **options), record(parent, second, **options))


def words(result):
    return text.plain(comparison.text(result))
