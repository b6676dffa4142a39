"""The same values are uploaded to the device on every step.

A mask, a table of positions or a whole dataset is kept on the host (the CPU), or is built there again, and is moved to
the device inside the loop. The finding is a warning from 256 kB a step. It is a note for smaller uploads, and for
weights that appear to be offloaded. If the loop uploads no data that changes, it may be reusing one batch, and the
finding is a note for the first 100 steps.

Bad:

    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    table = torch.randn(16384, 8)
    for x, y in batches:
        train_on(x.to(device) + table.to(device)[:16], y.to(device))

Good:

    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    table = torch.randn(16384, 8).to(device)
    for x, y in batches:
        train_on(x.to(device) + table[:16], y.to(device))
"""

from dataclasses import dataclass, field

from gradsleuth.analysis.code import hints, operands
from gradsleuth.facts import units
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.tape import Phase, Tape, Transfer, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Severity, Site, on
from gradsleuth.rules.device import offloading
from gradsleuth.rules.device.accelerator import AcceleratorRule

MIN_TAPES = 3
MIN_SPAN = 14  # Steps from the first upload to the latest. A critic, a closure or PPO reuses a batch for fewer.
LONG_SPAN = 100  # No method reuses one batch for this many steps. PPO's longest common setting is 80.
NOTE_BYTES = 16_000  # Below this, a copy costs no more than launching one more kernel.
WARNING_BYTES = 256_000


@dataclass
class _Uploads:
    """What one line has uploaded on the tapes so far, the first of which was on step `since`."""

    since: int = 0
    tapes: int = 0
    digests: dict[int | None, int] = field(default_factory=dict)
    """For the digest of each tensor on the latest tape, the number of consecutive tapes that had it."""
    beside_new_data: bool = False
    """Whether new data has been uploaded while this line's tensors stayed the same."""


class UploadedAgain(AcceleratorRule):
    name = "device/uploaded-again"
    examines = "step that was recorded operator by operator"
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, _Uploads] = BoundedDict(_Uploads)
        self._tape_at: int | None = None

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        if fact.step == self._tape_at:
            self.send(MeasureMore(deep=True))

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        self.examined()
        uploads: dict[Site | None, list[tuple[Transfer, Value]]] = {}
        for operator in tape.operators:
            if operator.transfer and operator.transfer.digest is not None and operator.phase is Phase.FORWARD:
                uploads.setdefault(operator.site, []).append((operator.transfer, operator.inputs[-1]))
        known = [
            (self._lines[site], each) for site in uploads for each, value in uploads[site] if _is_data(tape, value)
        ]
        has_new_data = any(line.tapes > 1 and each.digest not in line.digests for line, each in known)
        for site, copies in uploads.items():
            line = self._lines[site]
            line.digests = {transfer.digest: line.digests.get(transfer.digest, 0) + 1 for transfer, _ in copies}
            line.since, line.tapes = line.since or tape.step, line.tapes + 1
            always = line.tapes - 1  # The first tape starts in the middle of a step, and may miss the upload.
            same = [(transfer, value) for transfer, value in copies if line.digests[transfer.digest] >= always]
            size = sum(transfer.size for transfer, _ in same)
            if size < NOTE_BYTES:
                self.withdraw(site)
                continue
            line.beside_new_data |= has_new_data
            is_due = line.tapes >= MIN_TAPES and tape.step >= line.since + MIN_SPAN
            if is_due:
                self._report(tape, site, same, size)
            if not (is_due and line.beside_new_data) and (self._tape_at is None or self._tape_at <= tape.step):
                self._tape_at = line.since + (LONG_SPAN if is_due else MIN_SPAN)

    def _report(self, tape: Tape, site: Site | None, same: list[tuple[Transfer, Value]], size: int) -> None:
        line, transfers = self._lines[site], [transfer for transfer, _ in same]
        _, value = max(same, key=lambda copy: copy[0].size)
        weights = [each.parameter for _, each in same if each.parameter is not None]
        made_by = tape.storages[value.storage].allocated_by if value.storage is not None else None
        moved = hints.moved_names(site)
        binding = operands.latest_binding(moved[0], site) if len(moved) == 1 and site is not None else None
        made_at = tape.operators[made_by].site if made_by is not None else binding.site if binding else None
        seconds = sum(transfer.seconds for transfer in transfers)
        shapes = list({transfer.digest: each.shape for transfer, each in same}.values())
        one_batch = not line.beside_new_data and tape.step < line.since + LONG_SPAN
        intended = one_batch or offloading.is_likely(site, weights, shapes)
        self.report(
            Severity.WARNING if size >= WARNING_BYTES and not intended else Severity.NOTE,
            f"the same {units.size(size)} are uploaded to {transfers[0].target} on every step",
            at=site,
            fix="move the tensor once, before the loop; in a module, register it as a buffer",
            related=[(made_at, "the tensor is made here, on the host")],
            details=[
                f"a tensor of shape {wording.shape(value.shape)} had the same bytes on {line.tapes} sampled steps, "
                f"from step {line.since} to {tape.step}; the copy takes {wording.duration(seconds)} a step"
            ],
            evidence={"bytes_a_step": size, "seconds_a_step": seconds},
        )


def _is_data(tape: Tape, value: Value) -> bool:
    """Return whether an uploaded tensor can be a batch: it is not a number, a weight, or noise drawn in this step."""
    is_noise = value.source is not None and tape.operators[value.source].draw is not None
    return bool(value.shape) and not value.requires_grad and not is_noise
