"""One line makes the host wait for the device many times in every step.

`.item()`, `.cpu()`, `if tensor:` and `nonzero()` each make the host (the CPU) wait until the device has finished its
queued work. One wait in each step is the usual price of logging, so this note needs 8 waits from one line. The time
shown is that of the round trips alone, measured with an empty queue.

Bad:

    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        x, y = x.to(device), y.to(device)
        train_on(x, y)
        right = sum(hit.item() for hit in model(x).argmax(1) == y)

Good:

    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        x, y = x.to(device), y.to(device)
        train_on(x, y)
        right = (model(x).argmax(1) == y).sum().item()
"""

from gradsleuth.facts.tape import Phase, Tape
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Severity, Site, on
from gradsleuth.rules.device.accelerator import AcceleratorRule

MIN_TAPES = 3  # An evaluation shows up on at most two tapes, so three rule it out.
MIN_SYNCS = 8  # This is more waits per step than the number of metrics that one line logs.


class HostSyncs(AcceleratorRule):
    name = "device/host-syncs"
    examines = "step that was recorded operator by operator"
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._seconds: BoundedDict[Site | None, list[float]] = BoundedDict(list)

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        self.examined()
        waits: dict[Site | None, list[float]] = {}
        for operator in tape.operators:
            if operator.transfer and operator.transfer.target == "cpu" and operator.phase is not Phase.BACKWARD:
                waits.setdefault(operator.site, []).append(operator.transfer.seconds)
        for site, durations in waits.items():
            if len(durations) < MIN_SYNCS:
                continue
            seconds = self._seconds[site] = [*self._seconds[site][-MIN_TAPES:], sum(durations)]
            if len(seconds) >= MIN_TAPES:
                took = wording.duration(min(seconds))
                self.report(
                    Severity.NOTE,
                    f"the host waits for the device {len(durations):,} times a step on this line",
                    at=site,
                    fix="keep the values on the device, reduce or stack them there, and read the result once",
                    details=[f"the round trips take {took} a step, and each also waits for the device's queued work"],
                    evidence={"syncs_a_step": len(durations), "seconds_a_step": min(seconds)},
                )
