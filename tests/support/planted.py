"""A small language model whose loss counts the padding unless IGNORED is 0, and the checks of what is found in it."""

import datetime
import linecache
from pathlib import Path

import torch.distributed as dist
from experimenting import checked

LANGUAGE = """
model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
padded = [torch.randint(1, 20, (6, 12)) * (torch.arange(12) < torch.randint(3, 13, (6, 1))) for _ in range(40)]
padded = [each[:, : int(each.count_nonzero(1).max())] for each in padded]
data = [(each, each * 7 % 20) for each in padded]
def token_loss(scores, labels):
    return nn.functional.cross_entropy(scores.transpose(1, 2), labels, ignore_index=IGNORED)  # here
"""


def coverage(run, name):
    return next(each for each in run.coverage if each.rule == name)


def assert_finds(code, name, **options):
    assert_found_here(checked(code, **options), name)


def assert_found_here(run, name):
    """Expect one finding, from this experiment, on the line that ends in `# here`."""
    assert [each.rule for each in run.findings] == [name], coverage(run, name)
    assert linecache.getline(run.findings[0].location.file, run.findings[0].location.line).rstrip().endswith("# here")


def checked_on_rank(rank, world, codes):
    """Return the outcome of each program on this rank, by its name. This is for `ranks.launch`."""
    runs, timeout = {}, datetime.timedelta(seconds=60)
    for number, (name, code) in enumerate(codes.items()):
        store = Path(f"store-{number}").absolute().as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world, timeout=timeout)
        runs[name] = run = checked(code, steps=(8, 18))
        run.lines = [linecache.getline(each.location.file, each.location.line) for each in run.findings]
        dist.barrier()  # This would not match if either rank had begun another collective.
        dist.destroy_process_group()
    return runs
