"""Stop watching when the accelerator stops at a fault, and report that as the program's own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from gradsleuth.capture.control.bus import BusStage, EventBus, RecordedPass
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import patches
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.crash.crashes import fault_in
from gradsleuth.facts.base import Fact
from gradsleuth.facts.crashes import DeviceFault


@dataclass(eq=False)
class DeviceFaults:
    _clock: StepClock
    _bus: EventBus
    _instrumentation: Instrumentation
    _after_delivery: Callable[[Fact, RecordedPass | None], None]
    _fault: DeviceFault | None = None

    def install(self, installed: patches.Patches) -> None:
        def notice(kind: str) -> None:
            if self._fault is not None:
                return
            self._fault = DeviceFault(kind, self._clock.step, user_site())
            thread = self._clock.threads.ident or threading.get_ident()
            patches.bypassing.append(thread)
            installed.on_undo(lambda: patches.bypassing.remove(thread))
            tapes = self._instrumentation.tape_boundary
            tapes.run(self._instrumentation.switch_off)
            tapes.enabled = False
            self._report(self._fault)  # NCCL aborts the process when it meets the fault, so this cannot wait.

        installed.boundary.on_device_fault.append(notice)
        installed.on_undo(lambda: installed.boundary.on_device_fault.remove(notice))

    def finish(self, crash: BaseException | None) -> bool:
        """Report a fault at the line where it has ended the program. Return whether the device has stopped."""
        noticed = self._fault
        met = fault_in(crash, self._clock.step if noticed is None else noticed.step)
        self._fault = met or noticed
        if self._fault is not None:
            self._report(self._fault)
        if met is None and noticed is not None:
            self._bus.close(f"the device stopped after step {noticed.step}, and nothing later was watched")
        return self._fault is not None

    def _report(self, fault: DeviceFault) -> None:
        """The fact goes straight to the rules, since those that wait on the bus may need values from the device."""
        self._bus.stages[BusStage.RULES].deliver([fault])
        self._after_delivery(fault, None)
