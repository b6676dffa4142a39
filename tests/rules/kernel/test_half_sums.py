"""The CPU's own sums in bfloat16 draw nothing, a note or a warning, by how far they are from the true total."""

import pytest
import torch
from programs import watched

LAYERS = {
    "layer norm": ("nn.LayerNorm(32)", "torch.randn({rows}, 32).bfloat16()"),
    "embedding": ("nn.Embedding(1, 32)", "torch.zeros({rows}).long()"),
    "linear": ("nn.Linear(32, 32)", "torch.randn({rows}, 32).bfloat16()"),
}
PROGRAM = """
layer = {}.bfloat16()
for _ in range(3):
    layer.zero_grad()
    (layer({}) * (1 + torch.randn({rows}, 32))).sum().backward()
"""


@pytest.mark.parametrize(
    ("layer", "rows", "severities"),
    [
        ("layer norm", 128, []),
        ("layer norm", 800, ["note"]),
        ("layer norm", 2048, ["warning"]),
        ("layer norm", 16384, ["warning"]),
        ("embedding", 300, []),
        ("embedding", 2048, ["warning"]),
        ("linear", 2048, []),
    ],
)
def test_severity_follows_the_error(layer, rows, severities):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Each thread keeps a total of its own.
    try:
        run = watched(PROGRAM.format(*(part.format(rows=rows) for part in LAYERS[layer]), rows=rows), select="kernel")
    finally:
        torch.set_num_threads(threads)
    assert [(each.rule, each.severity) for each in run.findings] == [("kernel/saturated-sum", s) for s in severities]
