"""The base class of the rules on batches of tokens, which count sequences and revise their verdict as more come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from gradsleuth.analysis.code import token_lines
from gradsleuth.analysis.code.frameworks import Finder
from gradsleuth.analysis.loop.sequences import Sequences
from gradsleuth.facts.data.batches import Model
from gradsleuth.rules.base import (
    MAX_MODELS,
    BoundedDict,
    Component,
    Evidence,
    FrameworkSetting,
    Rule,
    Severity,
    Site,
    on,
)

T = TypeVar("T")

MIN_SEQUENCES = 6  # A fault in the preparation of data shows in most sequences, so this many are enough to see it.
NEARLY_ALL = 0.9  # This share leaves room for the odd example that is empty or cut short.


@dataclass(frozen=True)
class TokenVerdict:
    severity: Severity
    message: str
    fix: str
    lines: Sequence[tuple[Finder | Site | None, str]]
    """The lines to show, or the ways to find them, each with its label. The first that is found is the location."""
    details: Sequence[str]
    evidence: Evidence


class TokenRule(Rule, Generic[T]):
    """A subclass keeps counts of type `T` for each model, and judges them after each batch."""

    examines = "batch of tokens"
    uses = (Component.TOKENS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    needs_targets: ClassVar[bool] = True
    """The rule gets only the batches of a model that is trained to predict its own tokens."""
    counts: Callable[[], T]

    def start(self) -> None:
        self._counts: BoundedDict[Model, T] = BoundedDict(self.counts, MAX_MODELS)
        self._shown: BoundedDict[Model, tuple[Severity, str, Site | None] | None] = BoundedDict(
            lambda: None, MAX_MODELS
        )

    def judge(self, counts: T, batch: Sequences) -> TokenVerdict | None:
        """Add the batch to the counts, and return what they now show."""
        raise NotImplementedError

    def has_enough(self, sequences: int, needed: int = MIN_SEQUENCES) -> bool:
        """Return whether this many sequences can be judged, and set the rule's status to match."""
        if sequences < needed:
            self.decline(f"fewer than {needed} sequences of tokens were seen; train for more steps", "sequences")
        else:
            self.examined("sequences")
        return sequences >= needed

    def why_not_checked(self) -> str | None:
        if self.needs_targets and self.run.tokens.is_unreadable:
            return "the language model's loss does not show which tokens of the batch are its targets"
        return super().why_not_checked()

    @on(Sequences)
    def on_sequences(self, fact: Sequences) -> None:
        if self.needs_targets and not fact.source.predicts:
            return
        batch = fact.source.batch
        verdict, shown = self.judge(self._counts[batch.model], fact), self._shown[batch.model]
        if shown is not None and verdict is not None and shown[:2] == (verdict.severity, verdict.message):
            return
        if shown is not None:
            self.withdraw(shown[2])
            self._shown[batch.model] = None
        if verdict is None:
            return
        lines = [(token_lines.find(way, batch) if callable(way) else way, label) for way, label in verdict.lines]
        lines = [each for each in lines if each[0] is not None] + [(batch.site, "the model is called from here")]
        self._shown[batch.model] = (verdict.severity, verdict.message, lines[0][0])
        self.report(
            verdict.severity,
            verdict.message,
            at=lines[0][0],
            fix=verdict.fix,
            related=lines[1:],
            parameters=[each for each in batch.model.parameters if self.run.is_trained(each)],
            details=verdict.details,
            evidence=verdict.evidence,
        )
