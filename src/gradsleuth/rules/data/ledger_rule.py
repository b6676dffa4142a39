"""The base class of the rules that give the figures of the ledger of samples as their evidence."""

from gradsleuth.facts.data.batches import TrainingBatch
from gradsleuth.facts.data.ledger import SampleLedger
from gradsleuth.rules.base import Rule, on


class LedgerRule(Rule):
    _ledger: SampleLedger | None = None
    """The ledger of the dataloader that was trained on last."""

    @on(TrainingBatch)
    def note_ledger(self, fact: TrainingBatch) -> None:
        if fact.batches and (loader := fact.batches[-1].loader) is not None:
            self._ledger = loader.ledger

    def why_passed(self) -> str | None:
        evidence, figures = super().why_passed(), self._ledger and self._ledger.describe()
        who = "one rank" if self.run.ranks.world > 1 else "the program"
        return f"{evidence}; {who} {figures}" if evidence and figures else evidence
