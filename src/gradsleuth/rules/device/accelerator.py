"""The base class of the rules that apply only to a program which uses an accelerator."""

from gradsleuth.facts.loop import Backward
from gradsleuth.facts.tape import Tape
from gradsleuth.facts.timing import TimedStep
from gradsleuth.rules.base import Rule, on


class AcceleratorRule(Rule):
    _accelerated = False

    def why_not_applicable(self) -> str | None:
        return None if self._accelerated else "the program trains on the CPU alone"

    @on(Backward)
    def note_device_of_loss(self, fact: Backward) -> None:
        self._accelerated |= fact.on_device

    @on(Tape)
    def note_transfers(self, tape: Tape) -> None:
        """A step that uses an accelerator and has its loss on the host must copy something between the two."""
        self._accelerated = self._accelerated or any(operator.transfer for operator in tape.operators)

    @on(TimedStep)
    def note_device_of_weights(self, fact: TimedStep) -> None:
        self._accelerated |= fact.clock != "cpu"
