"""`step()` raised an error because the model was moved to another device and the optimizer's state was not.

An optimizer puts its state on the device of the parameters when it first steps, when it loads a checkpoint or, for
Adagrad, when it is built. Moving the model afterwards does not move that state.

Bad:

    optimizer = torch.optim.Adam(model.parameters())
    train_on(*batches[0])
    model.to(device)
    for x, y in batches:
        train_on(x.to(device), y.to(device))

Good:

    optimizer = torch.optim.Adam(model.parameters())
    train_on(*batches[0])
    model.to(device)
    optimizer.load_state_dict(optimizer.state_dict())
    for x, y in batches:
        train_on(x.to(device), y.to(device))
"""

from gradsleuth.facts.crashes import StateLeftBehind
from gradsleuth.facts.loop import StateLoaded
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, Severity, Site, on
from gradsleuth.rules.device.accelerator import AcceleratorRule


class OptimizerStateLeftBehind(AcceleratorRule):
    name = "device/state-left-behind"
    uses = (Component.CRASHES,)

    def start(self) -> None:
        self._loaded_at: Site | None = None

    def why_passed(self) -> str | None:
        return "no optimizer raised an error about its state's device"

    @on(StateLoaded)
    def on_state_loaded(self, fact: StateLoaded) -> None:
        self._loaded_at = fact.site

    @on(StateLeftBehind)
    def on_state_left_behind(self, fact: StateLeftBehind) -> None:
        self.report(
            Severity.ERROR,
            f"{wording.names(fact.parameters)} moved to {fact.device}, "
            f"and {fact.kind}'s state stayed on {fact.state_device}",
            at=fact.moved_at or fact.crash.site,
            fix="move the model before the optimizer is built or loaded, or call "
            "optimizer.load_state_dict(optimizer.state_dict()) after the move",
            related=[
                (self._loaded_at, "the state is loaded here"),
                (fact.built_at, "the optimizer is built here"),
                (fact.crash.site, "the error was raised here"),
            ],
            parameters=fact.parameters,
            details=[f"{fact.entry} is on {fact.state_device} for {len(fact.parameters)} parameter tensors"],
            evidence={"entry": fact.entry, "state_device": fact.state_device, "device": fact.device},
        )
