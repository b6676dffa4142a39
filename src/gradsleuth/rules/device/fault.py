"""PyTorch raised an error because the accelerator has stopped at a fault, such as an illegal memory access.

After a fault, every use of the device raises the same error, for as long as the process lives. Kernels run later than
the lines that launch them, so the traceback shows where the host noticed and not where the fault is. The cause is most
often a custom kernel or an extension that writes outside a tensor. An ECC or NVLink error is a fault of the hardware.

gradsleuth stops reading the device as soon as it meets the error, and leaves the program to meet it too.

Bad:

    model.to(device)
    for step, (x, y) in enumerate(batches):
        if step == 5:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")  # This stands for a kernel.
        train_on(x.to(device), y.to(device))

Good:

    model.to(device)
    for x, y in batches:
        train_on(x.to(device), y.to(device))
"""

from gradsleuth.facts.crashes import DeviceFault, OutOfRange
from gradsleuth.rules.base import Component, Severity, Site, on
from gradsleuth.rules.device.accelerator import AcceleratorRule

_OF_HARDWARE = ("ECC", "NVLink")


class DeviceStopped(AcceleratorRule):
    name = "device/fault"
    uses = (Component.CRASHES,)

    def _key(self, site: Site | None) -> str:
        """A device fails only once, wherever that is noticed."""
        return self.name

    def why_passed(self) -> str | None:
        return "the device reported no fault that another rule does not explain"

    @on(DeviceFault)
    def on_device_fault(self, fact: DeviceFault) -> None:
        fix = "run again with CUDA_LAUNCH_BLOCKING=1, which makes the traceback end at the kernel that fails"
        if any(word in fact.kind for word in _OF_HARDWARE):
            fix = "run on another device, and have this one tested: the fault is in the hardware"
        self.report(
            Severity.ERROR,
            f"the device stopped {f'after step {fact.step}' if fact.step else 'before the first step'}: {fact.kind}",
            at=fact.site,
            fix=fix,
            details=["this is the line at which the host noticed; the kernel that failed was launched here or earlier"],
            evidence={"fault": fact.kind, "step": fact.step},
        )

    @on(OutOfRange)
    def on_out_of_range(self, fact: OutOfRange) -> None:
        """Where the device looks up indices, `data/index-out-of-range` says more about a failed assertion."""
        if fact.on_device and any(not lookup.on_host for lookup in fact.lookups):
            self.withdraw(None)
