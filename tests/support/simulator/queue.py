"""The device's one stream: the work that it has yet to finish, and the events and waits that depend on that."""

import collections
import time

import torch

import simulator
from simulator.callers import Call, our_line

_pending = collections.deque()
_busy_until = 0.0
_held = False


class _Item:
    def __init__(self, action):
        self.action, self.due, self.done = action, max(_busy_until, time.perf_counter()), False


def reset():
    global _busy_until, _held
    _busy_until, _held = 0.0, False
    advance()


def occupy(seconds):
    global _busy_until
    _busy_until = max(_busy_until, time.perf_counter()) + seconds


def hold(held=True):
    global _held
    _held = held


def advance(until=None):
    """Finish what is queued, or only up to one item, without counting a wait."""
    while _pending and not (until is not None and until.done):
        item = _pending.popleft()
        if item.action is not None:
            item.action()
        item.done = True


def put(action=None):
    _pending.append(item := _Item(action))
    return item


def poll():
    if simulator.failure is not None:
        raise RuntimeError(simulator.failure)
    while _pending and not _held and _pending[0].due <= time.perf_counter():
        advance(_pending[0])


def wait(what, until=None):
    simulator.waits.append(Call(what, our_line()))
    remaining = (_busy_until if until is None else until.due) - time.perf_counter()
    if remaining > 0:
        time.sleep(remaining)
    advance(until)
    poll()


class Event(torch.Event):
    _item = None

    def record(self, stream=None):
        poll()
        self._item = put()

    def query(self):
        poll()
        return self._item is None or self._item.done

    def synchronize(self):
        if self._item is not None:
            wait("synchronize", self._item)

    def wait(self, stream=None):
        """There is one stream, so it is in order already."""

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._item.due - self._item.due) * 1000


class Stream(torch.Stream):
    def query(self):
        return self.record_event().query()

    def synchronize(self):
        wait("synchronize")

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record()
        return event

    def wait_event(self, event):
        """There is one stream, so it is in order already."""
