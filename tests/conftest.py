import gc

import pytest
import torch

pytest.register_assert_rewrite("programs", "unharmed")
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _freeze_imported_objects():
    """Without this, the garbage collector walks all that the frameworks have imported, several times in each test."""
    gc.collect()
    gc.freeze()
