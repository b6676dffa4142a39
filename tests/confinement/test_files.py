"""A confined program sees what it would see without us. The `project` fixture checks that no real file changes."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from confined import python, run, shell

from gradsleuth.confinement import cleanup, mirror

LISTING = r"find . -printf '%p %y %m %l\n' | sort; find . -type f | sort | xargs -r cat"
COMMANDS = [
    "echo new > best.pt; echo more >> log.csv; echo through > last.pt; truncate -s 3 runs/old/1.pt",
    "rm best.pt; rm -r runs; mkdir runs; test ! -e runs/old; rmdir empty",
    "mv best.pt older.pt; echo new > best.pt; echo more >> older.pt; mv log.csv runs/old/1.pt",
    "mv runs archive; cd archive/old; pwd -P; echo x >> 1.pt; ls ..; cd ../..; cp -a archive copy; rm -r archive",
    "mkdir -p out/day/1/; cd out/day/1; /bin/pwd; echo x > ../../x; cat ../../../best.pt; realpath ../../x",
    "ln -sfn empty latest; echo x > latest/x; ln best.pt hard; echo y >> hard; ln -s $PWD/made to; echo z > to",
    "echo x > latest/3.pt; rm latest/1.pt; cat latest/../old/2.pt; readlink last.pt; rm latest",
    "chmod 600 best.pt; chmod -R go-rx runs; touch -d 2001-01-01 log.csv; date -r log.csv +%Y",
    "exec 2>&1; rmdir runs || mkdir runs || rm no || mv -T empty runs || touch no/x best.pt/x || cat best.pt/ || :",
    "printf '#!/bin/sh\\necho ran' > job; chmod +x job; ./job; cp /bin/echo .; ./echo hi; rm echo",
    "sed -i s/best/worst/ best.pt; tar cf a.tar runs; rm -r runs; tar xf a.tar; rm a.tar; cat <(echo x) >/dev/null",
    "exec 3< best.pt; echo x >> /proc/self/fd/3; echo y > /proc/self/cwd/log.csv; echo z > /dev/stdout",
    "mkfifo pipe; echo x > pipe & cat pipe; wait; ln -s loop loop; cat loop 2>&1 || :",
]


def assert_same_as_unconfined(layer, project, code):
    plain = shutil.copytree(project, project.with_name("plain"), symlinks=True)
    (plain / "last.pt").unlink()
    (plain / "last.pt").symlink_to(plain / "best.pt")
    expected = subprocess.run(["bash", "-ec", code], cwd=plain, capture_output=True, text=True, check=True).stdout
    assert shell(layer, code) == expected.replace(str(plain), str(project))


@pytest.mark.parametrize("code", COMMANDS)
def test_commands_see_their_own_changes(layer, project, code):
    assert_same_as_unconfined(layer, project, f"({code}); {LISTING}")


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "3"))))
def test_random_operations_succeed_and_fail_as_without_us(scratch, project, tmp_path, seed):
    names = ["best.pt", "log.csv", "runs", "runs/old", "runs/old/1.pt", "runs/a", "empty", "empty/a"]
    names += ["latest", "latest/2.pt", "last.pt", "a", "a/b"]
    calls = [
        *("os.rename({!r}, {!r})", "os.symlink({!r}, {!r})", "os.link({!r}, {!r})", "shutil.copy({!r}, {!r})"),
        *("os.mkdir({!r})", "os.rmdir({!r})", "os.unlink({!r})", "shutil.rmtree({!r})", "sorted(os.listdir({!r}))"),
        *(
            "open({!r}).read()",
            "open({!r}, 'a').write('a')",
            "open({!r}, 'x').write('x')",
            "open({!r}, 'w').write('w')",
        ),
    ]
    draw = random.Random(seed)
    lines = [draw.choice(calls).format(*draw.sample(names, 2)) for _ in range(100)]
    (tmp_path / "calls.py").write_text(
        f"import os, shutil\nfor c in {lines}:\n try: print(c, eval(c))\n except OSError: print(c, 'failed')"
    )
    assert_same_as_unconfined(scratch.new_layer(), project, f"{sys.executable} -S ../calls.py; {LISTING}")


def test_native_code_and_shared_memory_work(layer, project):
    code = """
        import mmap, multiprocessing as mp, multiprocessing.connection as c, multiprocessing.shared_memory as m
        import os, sqlite3, tempfile
        with sqlite3.connect("runs/log.db") as db:
            db.executescript("pragma journal_mode=wal; create table t(x); insert into t values (7)")
        with open("best.pt", "r+b") as file:
            mmap.mmap(file.fileno(), 0)[:4] = b"last"
        os.fchmod(os.open("log.csv", os.O_RDONLY), 0)
        tempfile.TemporaryFile(dir=".").write(b"x")
        os.makedirs("a" * 90)
        listener = c.Listener("a" * 90 + "/socket")
        c.Client(listener.address)
        memory = m.SharedMemory(create=True, size=8)
        assert m.SharedMemory(memory.name).size == 8
        memory.unlink()
        with mp.get_context("spawn").Pool(1) as pool:
            print(*db.execute("select x from t"), pool.map(abs, [-1]), open("best.pt").read())
    """
    assert python(layer, code) == "(7,) [1] last.pt\n\n"


def test_a_new_layer_has_only_the_caches_of_the_last(scratch, layer):
    hub = "~/.cache/huggingface/hub"
    shell(layer, f"mkdir -p {hub} ~/.cache/mine; echo weights > {hub}/model; touch ~/.cache/mine/a new.pt; rm best.pt")
    assert shell(layer, "ls *.pt").split() == ["last.pt", "new.pt"]
    listing = shell(scratch.new_layer(), f"ls *.pt; ls ~/.cache; cat {hub}/model")
    assert listing.split() == ["best.pt", "last.pt", "huggingface", "weights"]


def test_only_the_kept_folder_is_really_written(scratch, tmp_path, project):
    record = tmp_path / "record"
    record.mkdir()
    (record / "out").symlink_to(project)
    scratch.keep(record)
    shell(scratch.new_layer(), "echo x > ../record/a; mv ../record/a ../record/b; echo y > ../record/out/best.pt")
    assert sorted(os.listdir(record)) == ["b", "out"]


def test_the_kept_folder_outlasts_a_program_that_deletes_its_parent(scratch, tmp_path):
    (record := tmp_path / "out" / "record").mkdir(parents=True)
    (record / "a").touch()
    scratch.keep(record)
    shell(scratch.new_layer(), "rm -r ../out; test ! -e ../out; touch ../out/record/b")
    assert sorted(os.listdir(record)) == ["a", "b"]


def test_a_file_that_someone_else_deletes_can_be_created(scratch, tmp_path):
    (tmp_path / "lock").touch()
    layer = scratch.new_layer()
    (tmp_path / "lock").unlink()
    assert shell(layer, "echo x > ../lock; cat ../lock") == "x\n"
    assert not (tmp_path / "lock").exists()


def test_an_inherited_descriptor_is_disconnected(layer):
    with open("log.csv", "a") as log:
        run(layer, ["bash", "-ec", f"echo x >&{log.fileno()}; echo x >&0"], pass_fds=[log.fileno()], stdin=log)


def test_the_kernel_refuses_a_write_that_is_not_redirected(layer, project):
    command = layer.confine(["sh", "-c", "echo x > best.pt || rm log.csv || mkdir new || mv runs old || echo refused"])
    start = command.index("-c") + 1
    switch_off = "import gradsleuth.confinement.redirection as r; r.Redirection.edit = lambda *_: None; from "
    command[start] = command[start].replace("from ", switch_off)
    assert subprocess.run(command, capture_output=True, text=True).stdout == "refused\n"


def test_a_file_too_large_to_copy_is_refused(scratch, tmp_path):
    with open(tmp_path / "huge", "w") as file:
        file.truncate(int(shutil.disk_usage(tmp_path).free * mirror.MAX_SHARE_OF_FREE_SPACE * 1.5))
    layer = scratch.new_layer()
    assert shell(layer, "echo x >> ../huge || echo failed") == "failed\n"
    assert layer.refusals() == [f"writing to {tmp_path}/huge, which is too large to copy to TMPDIR"]
    (tmp_path / "huge").unlink()


def test_statuses_and_signals_pass_through(layer):
    assert subprocess.run(layer.confine(["sh", "-c", "exit 3"])).returncode == 3
    assert subprocess.run(layer.confine(["sh", "-c", "kill -SEGV $$"])).returncode == -signal.SIGSEGV
    code = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.1; done"
    with subprocess.Popen(layer.confine(["sh", "-c", code]), stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.terminate()
    assert job.returncode == 7


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_check(layer, tmp_path, kill):
    before = set(os.listdir(tmp_path / "tmp"))
    code = "rm best.pt; setsid sleep 600 & sleep 601"
    command = [sys.executable, "-m", "gradsleuth", "check", "--out", tmp_path / "out", "--", "sh", "-c", code]
    with subprocess.Popen(command, start_new_session=True) as job:
        while list((started := children(job.pid)).values()).count("sleep") < 2:
            assert job.poll() is None
            time.sleep(0.05)
        kill(job.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(map(is_alive, started)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert set(os.listdir(tmp_path / "tmp")) == before


def children(pid):
    try:
        return {each: each.name() for each in psutil.Process(pid).children(recursive=True)}
    except psutil.NoSuchProcess:
        return {}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_next_check_deletes_abandoned_folders_and_no_others(tmp_path):
    live = cleanup.TemporaryFolders([tmp_path])
    abandoned = f"{live.paths[0]}-abandoned"
    os.makedirs(f"{abandoned}/read-only/inner")
    os.chmod(f"{abandoned}/read-only", 0o500)
    for path in (abandoned, *live.paths):
        os.utime(path, (0, 0))
    cleanup.TemporaryFolders([tmp_path]).close()
    assert [str(path) for path in tmp_path.iterdir()] == live.paths
    live.close()
    assert not os.listdir(tmp_path)
