"""Choose the tapes that a rule replays: one for each model on each line that calls backward."""

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.subjects import Site

PROBED_TAPE = 2  # The second tape is replayed, because a layer that starts at zero passes nothing on before an update.
MAX_MODELS = 64  # Further models are not replayed.


class ProbeSchedule:
    def __init__(self) -> None:
        self.probed: set[tuple[Site | None, int | None]] = set()
        self._tapes: dict[Site | None, int] = {}
        """For each line, the tapes of models that are still to be replayed, since the line's latest replay."""

    def is_due(self, flow: Flow) -> bool:
        """Count the tape, and return whether its model is ready for a replay and has had none."""
        if flow.tape.refused or len(self.probed) >= MAX_MODELS or _key(flow) in self.probed:
            return False
        tapes = self._tapes.pop(flow.tape.site, 0) + 1
        self._tapes = dict([*self._tapes.items()][1 - MAX_MODELS :]) | {flow.tape.site: tapes}
        return tapes >= PROBED_TAPE

    def note_probed(self, flow: Flow) -> None:
        self.probed.add(_key(flow))
        self._tapes.pop(flow.tape.site, None)


def _key(flow: Flow) -> tuple[Site | None, int | None]:
    return flow.tape.site, next((call.module for call in paths.training_calls(flow)), None)
