"""The loss is passed to `backward()` as its own upstream gradient.

`loss.backward(loss)` multiplies every gradient by the value of the loss. Learning slows down as the loss falls, and
reverses if the loss is negative.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward(loss)
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
"""

from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, Rule, Severity, on


class LossAsOwnGradient(Rule):
    name = "gradient/loss-as-own-gradient"
    examines = "backward pass"
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("gradient/exploding",)
    needs_steps = 1

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self.examined()
        trained = [p for p in fact.written if self.run.is_trained(p)] if fact.seeded_by_itself else []
        if trained and not self.has_reported(fact.site):
            self.report(
                Severity.WARNING,
                "backward() is given the loss itself as the upstream gradient",
                at=fact.site,
                fix="call loss.backward() with no argument",
                parameters=trained,
                details=[f"every gradient of step {fact.step} is multiplied by {wording.figure(fact.loss)}"],
                evidence={"factor": fact.loss},
            )
