"""`--stop-on` ends a doomed run, and lets it clean up."""

from programs import LOOP, execute, run_with_report, script

import gradsleuth
from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.facts.settings import Settings
from gradsleuth.watcher.stopping import STANDING_STEPS, Stopping

DOOMED = """
try:
    for x, y in batches * 100:
        try:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.zero_grad()
            optimizer.step()
        except Exception:
            pass
finally:
    print("cleaned up")
"""


def test_a_doomed_run_ends_early_and_cleans_up(tmp_path):
    result, report = run_with_report(tmp_path, "--stop-on", "error", script(tmp_path, DOOMED))
    (process,), (finding,) = report["processes"], report["findings"]
    assert (result.returncode, result.stdout) == (1, "cleaned up\n")
    assert process["steps"] < 40 and process["stopped_by"] == finding["rule"]
    assert f"stopped early, because of {finding['rule']}" in result.stderr and "Traceback" not in result.stderr


def test_a_block_is_left_early_only_if_it_is_doomed():
    with gradsleuth.watch(stop_on="warning", quiet=True) as doomed:
        execute(DOOMED)
    with gradsleuth.watch(stop_on="warning", quiet=True) as healthy:
        execute(LOOP)
    assert "stopped early" in str(doomed)
    assert "watched 40 backward passes" in str(healthy) and "stopped" not in str(healthy)


def test_a_finding_that_is_withdrawn_or_mild_stops_nothing():
    stopping = Stopping(Settings((), stop_on="error"))
    error, warning = (Finding("loop/x", severity, "", "", 1, severity.value) for severity in list(Severity)[:2])
    for findings in ([error], [warning], [warning], [error]):
        stopping.note(findings)
        assert not any(stopping.begin_step() for _ in range(STANDING_STEPS))
    assert stopping.begin_step().code == 1
