"""Check that a correct program draws no alarm, and computes what it does when it is not watched."""

import warnings

import torch
from programs import alarms, execute

import gradsleuth


def assert_unharmed(code):
    """Assert that watching changes nothing and reports no alarm. The program must leave its model in `model`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, state = execute(code)["model"].state_dict(), torch.get_rng_state()
        with gradsleuth.watch(quiet=True) as run:
            watched = execute(code)["model"].state_dict()
    assert not run.internal_errors, run.internal_errors[0].traceback
    assert not alarms(run) and "no training was seen" not in str(run), str(run)
    assert torch.equal(state, torch.get_rng_state())
    assert plain.keys() == watched.keys() and all(map(torch.equal, plain.values(), watched.values()))
    return run
