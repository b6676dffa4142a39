"""`gradsleuth compare` as a user meets it: exit statuses, JSON, records that cannot be compared, real processes."""

import json
import shutil

import pytest
from programs import LOOP, ROOT, command_line, environment, need_simulator, script
from recording import record

from gradsleuth.cli.main import main
from gradsleuth.record import writer

SAMPLES = ROOT / "tests" / "comparison" / "samples"
OTHER = """
net = nn.Conv1d(1, 1, 3)
for _ in range(3):
    net(inputs[:4, None]).square().mean().backward()
"""
DEVICES = """
import simulator

def train(device, fault):
    import gradsleuth
    simulator.faults.clear()
    simulator.faults.update(fault)
    torch.manual_seed(0)
    with gradsleuth.watch(quiet=True):
        net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
        adam = torch.optim.Adam(net.parameters())
        for x, y in batches[:5]:
            adam.zero_grad()
            loss_fn(net(x.to(device)), y.to(device)).backward()
            adam.step()

def garble(kernel, target, source, *rest):
    return kernel(target, source.flip(0) if source is batches[1][0] else source, *rest)

wrong = {"tanh_backward.default": lambda kernel, *args: kernel(*args) * 1.2}
for device, fault in (("cpu", {}), ("sim", {}), ("sim", wrong), ("sim", {"upload": garble})):
    train(device, fault)
"""
RANKS = """
import multiprocessing, os

def train(rank, factor):
    os.environ["RANK"] = rank
    inputs[32:] *= factor
    for x, y in torch.utils.data.DataLoader(batches[:8], batch_size=None, num_workers=1):
        train_on(x, y)

for job in (("1", 1), ("0", 1), ("0", 1), ("1", 2)):
    process = multiprocessing.get_context("fork").Process(target=train, args=job)
    process.start()
    process.join()
"""


@pytest.fixture
def compare(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["compare", *map(str, arguments)])
        output = capsys.readouterr()
        return stop.value.code, output.out or output.err

    return call


@pytest.fixture
def pair(tmp_path):
    return [shutil.copytree(SAMPLES / "format-1" / name, tmp_path / name) for name in "ab"]


def record_several(parent, code, names):
    """Record several trainings in one child, since importing torch takes seconds. Move each trace to a named run."""
    paths = environment(PYTHONPATH=str(ROOT / "tests" / "support"))
    ran = command_line(parent, "run", "--out", "all", script(parent, code), env=paths)
    assert ran.returncode == 0 and "internal error" not in ran.stderr, ran.stderr
    (folder,) = (parent / "all").iterdir()
    traces = sorted(folder.glob("trail-*"), key=lambda path: json.loads(path.read_text().splitlines()[0])["time"])
    for name, trace in zip(names, traces, strict=True):
        (parent / name).mkdir(exist_ok=True)
        for path in (folder / "run.jsonl", trace):
            shutil.copy(path, parent / name)


def error_line(result):
    status, output = result
    assert status == 2 and output.startswith("gradsleuth: error: ") and output.count("\n") == 1
    return output


@pytest.mark.parametrize("name", [path.name for path in SAMPLES.iterdir()])
def test_every_released_format_compares(name, compare, tmp_path):
    status, output = compare(SAMPLES / name / "a", SAMPLES / name / "b", "--json", tmp_path / "out.json")
    document = json.loads((tmp_path / "out.json").read_text())
    expected = json.loads((SAMPLES / name / "expected.json").read_text())
    assert status == 1 and "damaged" not in output
    assert {key: document["parting"][key] for key in expected} == expected
    assert len(document["processes"][0]["drift"]) == 4


def test_a_new_trace_agrees_with_the_sample(compare, tmp_path):
    """Sketches made by this release must agree with those that the first release made."""
    status, output = compare(
        SAMPLES / "format-1" / "a", record(tmp_path, (SAMPLES / "format-1" / "code.txt").read_text())
    )
    assert status == 0, output


def test_misuse(compare, pair, tmp_path):
    assert "does not exist" in error_line(compare(pair[0], tmp_path / "nowhere"))
    assert "both arguments are the run" in error_line(compare(pair[0], pair[0] / "run.jsonl"))
    assert "has no run trace" in error_line(compare(pair[0], ROOT / "tests" / "record" / "samples" / "format-1"))
    assert "no training was seen" in error_line(compare(pair[0], record(tmp_path / "idle", "")))
    assert "not runs of one script" in error_line(compare(pair[0], record(tmp_path / "other", OTHER)))
    assert "cannot write" in error_line(compare(*pair, "--json", tmp_path / "no" / "such.json"))
    assert "Missing argument" in error_line(compare(pair[0]))


def test_newer_and_unreadable_traces_are_refused(compare, pair):
    (path,) = pair[1].glob("trail-*")
    path.write_text('{"kind": "trail", "format": 99}\n')
    assert "format 99; upgrade" in error_line(compare(*pair))
    path.write_bytes(b"\xff\x00\n")
    assert f"{path}:1 is not an entry" in error_line(compare(*pair))


def test_any_one_line_may_be_damaged(compare, pair):
    (path,) = pair[1].glob("trail-*")
    lines = path.read_text().splitlines(keepends=True)
    for number in range(len(lines)):
        path.write_text("".join([*lines[:number], lines[number][:10] + "[\n", *lines[number + 1 :]]))
        status, output = compare(*pair)
        assert status == 1 and f"a damaged line: {path}:{number + 1}" in output


def test_a_killed_run_is_compared_as_far_as_it_got(compare, tmp_path):
    whole, killed = (record(tmp_path, LOOP) for _ in range(2))
    (path,) = killed.glob("trail-*")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-6])[:-9])
    status, output = compare(whole, killed)
    assert status == 0 and "identical" in output and "the end of run B" in output


def test_another_device(compare, tmp_path):
    need_simulator()
    record_several(tmp_path, DEVICES, ["cpu", "sound", "wrong", "garbled"])
    status, output = compare(tmp_path / "cpu", tmp_path / "sound")
    assert status == 0 and ["device", "cpu", "sim"] in [line.split() for line in output.splitlines()], output
    status, output = compare(tmp_path / "cpu", tmp_path / "wrong")
    assert status == 1 and "aten.tanh_backward gives different results" in output and "--> train.py:" in output, output
    status, output = compare(tmp_path / "cpu", tmp_path / "garbled")
    assert status == 1 and "aten._to_copy changes the values that it copies in run B" in output, output


def test_ranks_are_paired_and_workers_leave_no_trace(compare, tmp_path):
    record_several(tmp_path, RANKS, "aabb")
    status, output = compare(tmp_path / "a", tmp_path / "b")
    assert status == 1 and "rank 1: different data: the runs diverge in the forward pass of step 3" in output, output
    assert "rank 0: identical" in output


def test_other_arguments_are_listed_and_other_folders_are_not(compare, pair):
    for folder, command in zip(pair, (["python", "a/train.py"], ["python3", "b/train.py", "--fast"]), strict=True):
        writer.begin_run(folder, command, [], [])
    assert ["command", "train.py", "train.py", "--fast"] in map(str.split, compare(*pair)[1].splitlines())
