"""Workers that are not forked, as on macOS and from Python 3.14, are examined like forked ones."""

import json

from programs import environment, python

PROGRAM = """
import json, multiprocessing, sys
import numpy, torch

class Noisy(torch.utils.data.Dataset):
    def __init__(self, shared):
        self.generator, self.shared = numpy.random.RandomState(0), shared
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return torch.tensor([index + (self.generator if self.shared else numpy.random).rand()])

def train(method, shared):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for x in torch.utils.data.DataLoader(Noisy(shared), 2, num_workers=2, multiprocessing_context=method):
        optimizer.zero_grad()
        model(x.float()).square().mean().backward()
        optimizer.step()
    return model.weight.item()

if __name__ == "__main__":
    import gradsleuth
    multiprocessing.set_forkserver_preload(["torch"])
    results = {}
    for method, shared in [("spawn", True), ("forkserver", True), ("forkserver", False)]:
        with gradsleuth.watch(quiet=True, select="data/workers-share-seed") as run:
            weight = train(method, shared)
        (status,) = [each.status for each in run.coverage if each.rule == "data/workers-share-seed"]
        lines = [finding.location.source.strip() for finding in run.findings]
        results[f"{method} {shared}"] = [status, lines, weight == train("fork", shared), len(run.internal_errors)]
    print(json.dumps(results))
"""


def test_a_shared_generator_is_found_and_the_training_is_unchanged(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    result = python(tmp_path, "train.py", env=environment(PYTHONHASHSEED="random"))
    assert result.returncode == 0, result.stderr
    line = "self.generator, self.shared = numpy.random.RandomState(0), shared"
    assert json.loads(result.stdout) == {
        "spawn True": ["found", [line], True, 0],
        "forkserver True": ["found", [line], True, 0],
        "forkserver False": ["passed", [], True, 0],
    }
