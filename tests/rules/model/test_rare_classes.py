"""The labels of a few batches do not show how hard it is to guess a large vocabulary."""

import pytest
from programs import watched

VOCABULARY = """
frequencies = 1 / torch.arange(1.0, 4001)
model = nn.Linear(8, 4000)
optimizer = torch.optim.Adam(model.parameters(), lr={rate})
for x, _ in batches * 2:
    train_on(x, frequencies.multinomial(16, replacement=True))
"""


@pytest.mark.parametrize(("rate", "is_stalled"), [(0.03, False), (1e-7, True)])
def test_a_loss_that_has_fallen_is_not_called_stalled(rate, is_stalled):
    run = watched(VOCABULARY.format(rate=rate), select="model/stalled")
    assert bool(run.findings) == is_stalled, str(run)
