import functools
import gc
import sys

import pytest
import torch

pytest.register_assert_rewrite("programs", "unharmed")
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _freeze_imported_objects():
    """Without this, the garbage collector walks all that the frameworks have imported, several times in each test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _forget_the_outcomes_of_children():
    """To a heap scan, these caches are the program's own variables, and over many files they grow beyond its cap."""
    yield
    for module in filter(None, map(sys.modules.get, ("programs", "ranks"))):
        for cached in (each for each in vars(module).values() if type(each) is type(functools.cache(print))):
            cached.cache_clear()
