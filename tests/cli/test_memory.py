"""These tests cover `gradsleuth memory`, `--trace`, and programs that ran out of memory or were killed."""

import json
import signal
import sys

import pytest
from click.testing import CliRunner
from metering import memory_command
from programs import IMPORTS, ROOT, command_line, need_simulator, run_with_report

from gradsleuth.cli.memory import memory
from gradsleuth.cli.run import run

linux = pytest.mark.skipif(sys.platform != "linux", reason="caps and reads memory as Linux does")

LONG_FORWARD = """
import os, resource
cell = nn.Linear(8, 8)
h = cell(torch.randn(250_000, 8))
for t in range(20):
    h = torch.tanh(h)  # here
"""
SIMULATED = f"""
sys.path.insert(0, {str(ROOT / "tests" / "support")!r})
import simulator, time
model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 3)).to("sim")
simulator.faults["upload"] = lambda kernel, *args: time.sleep(0.002) or kernel(*args)
for step in range(24):
    x, y = torch.randn(16, 8), torch.randn(16, 3)
    (model(x.to("sim").to(torch.float32)) * y.to("sim")).sum().backward()
"""


def script(folder, code):
    """Write the script and return its name. It builds no optimizer, whose imports would double the child's time."""
    (folder / "train.py").write_text(IMPORTS + code)
    return "train.py"


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (memory, ["--budget", "8", "train.py"], "with its unit"),
        (memory, ["--budget", "lots", "train.py"], "not 'lots'"),
        (memory, ["--steps", "0", "train.py"], "at least 1"),
        (memory, ["--json", "train.py"], "would overwrite"),
        (memory, ["missing.py"], "no such script"),
        (memory, [], "nothing to run"),
        (run, ["--trace", "train.py"], "--trace would overwrite"),
        (run, ["--trace", "a.json", "--json", "a.json", "train.py"], "both write"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, command, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(command, arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not list(tmp_path.iterdir())


def test_memory_is_reported_by_device_as_text_as_json_and_from_the_record(tmp_path):
    need_simulator()
    result = memory_command(
        tmp_path, "--json", "out.json", "--budget=1MiB", "--steps=3", script(tmp_path, "print(1)" + SIMULATED)
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.returncode, result.stdout, report["internal_errors"]) == (0, "1\n", [])
    device, host = report["profiles"][0]["devices"]
    assert (device["device"], host["device"]) == ("sim:0", "cpu")
    assert device["moments"][0]["kinds"]["parameters"] == 4 * (8 * 512 + 512 + 512 * 3 + 3)
    assert host["moments"][0]["kinds"]["saved_activations"] == 0
    assert f"a batch of {device['batch']['fits']} fits the budget of 1.05 MB" in result.stderr
    assert "verdict: not a leak" in result.stderr
    assert command_line(tmp_path, "report").stdout in result.stderr


def test_transfers_are_timed_and_traced(tmp_path):
    need_simulator()
    result, report = run_with_report(tmp_path, "--trace", "trace.json", "--no-deep", script(tmp_path, SIMULATED))
    time = report["processes"][0]["time"]
    assert (time["clock"], time["parts"]["transfers"] >= 0.004) == ("host", True)
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("transfers") == 2
    assert "as the host saw them" in result.stderr


@linux
def test_a_first_backward_that_runs_out_under_a_cap_is_explained(tmp_path):
    code = """
loss = h.mean()
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 200_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
(loss + h[:, :1].expand(-1, 1000)[0].mean()).backward()
"""
    result = memory_command(tmp_path, "--no-estimate", "--json", "out.json", script(tmp_path, LONG_FORWARD + code))
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.returncode, report["internal_errors"]) == (1, [])
    assert result.stderr.startswith("Traceback")
    (finding,), (found,) = report["findings"], report["profiles"][0]["devices"]
    assert (finding["rule"], finding["evidence"]["phase"]) == ("memory/out-of-memory", "backward")
    assert finding["related"][0]["source"].endswith("# here")
    assert (found["verdict"]["kind"], found["peak"] > 1_160_000_000) == ("honest", True)
    assert "step 1 needs at least" in result.stderr
    assert "address space is capped" in result.stderr


@linux
def test_a_model_too_large_to_build_is_estimated_and_no_file_is_changed(tmp_path):
    code = """
import resource
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 4_000_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
model = nn.Linear(500_000, 500_000, bias=False)
model(torch.randn(2, 500_000)).sum().backward()
torch.save(model.state_dict(), "best.pt")
"""
    (tmp_path / "best.pt").write_text("a week of training")
    result = memory_command(tmp_path, "--json", "out.json", "--html", "out.html", script(tmp_path, code))
    if "--allow-unconfined" in result.stderr:
        pytest.skip("this machine cannot confine a copy")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.returncode, report["internal_errors"]) == (1, [])
    (finding,), (profile,) = report["findings"], report["profiles"]
    assert finding["rule"] == "memory/out-of-memory" and "gradsleuth memory" not in finding["fix"]
    assert profile["estimated"] and profile["devices"][0]["peak"] == pytest.approx(2e12, rel=0.001)
    assert "estimate: step 1 peaks at 2 TB" in result.stderr
    assert "Estimated peak" in (tmp_path / "out.html").read_text()
    assert (tmp_path / "best.pt").read_text() == "a week of training"


@linux
def test_a_kill_in_the_first_forward_pass_leaves_its_holders(tmp_path):
    result, report = run_with_report(tmp_path, script(tmp_path, LONG_FORWARD + "os.kill(os.getpid(), 9)"))
    (state,) = report["last_memory"]
    assert (result.returncode, state["step"], state["phase"]) == (-signal.SIGKILL, 1, "forward")
    assert state["holders"][0]["place"]["source"].endswith("# here")
    assert report["peak_resident"] > state["holders"][0]["bytes"] > 100_000_000
    assert "killed before its first step ended" in result.stderr


@linux
def test_a_kill_after_many_steps_leaves_the_trend(tmp_path):
    code = """
kept, model = [], nn.Linear(8, 3)
for step in range(80):
    model(torch.randn(16, 8)).sum().backward()
    kept.append(torch.ones(1_500_000))  # here
import os
os.kill(os.getpid(), 9)
"""
    result, report = run_with_report(tmp_path, "--select", "out-of-memory", script(tmp_path, code))
    (state,) = report["last_memory"]
    assert state["bytes_per_step"] == pytest.approx(6_000_000, rel=0.3)
    assert state["holders"][0]["place"]["source"].endswith("# here")
    assert "resident memory rose" in result.stderr
