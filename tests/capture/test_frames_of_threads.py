"""Another thread's frame is read with no garbage collection in between, which can crash Python 3.11.7."""

import gc
import sys
import threading

from gradsleuth.capture.core import frames


def test_the_collector_is_off_only_while_the_frames_are_listed(monkeypatch):
    seen, original = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: seen.append(gc.isenabled()) or original())
    assert frames.frame_of_thread(threading.get_ident()) is not None
    assert seen == [not (3, 11) <= sys.version_info < (3, 11, 8)] and gc.isenabled()
