import gc
import multiprocessing

import pytest
import torch

pytest.register_assert_rewrite("programs", "unharmed")
torch.set_num_threads(1)
# From Python 3.14 workers are not forked by default, and the classes of a program in a string cannot be pickled.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True, scope="module")
def _freeze_imported_objects():
    """Without this, the garbage collector walks all that the frameworks have imported, several times in each test."""
    gc.collect()
    gc.freeze()
