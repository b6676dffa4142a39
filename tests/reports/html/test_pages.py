"""The text and the plots of the HTML pages are those of the run."""

import dataclasses
import json
import math
import runpy
import shutil

import click
import pages
import pytest
from pages import Page
from programs import LOOP, ROOT, command_line, python, script

from gradsleuth.cli.main import commands
from gradsleuth.facts.findings import PlotKind
from gradsleuth.facts.sweep import Row, Sweep
from gradsleuth.record import series_reader, trace_writer
from gradsleuth.record.reader import Reader
from gradsleuth.reports import html
from gradsleuth.reports.html import cards

generate = runpy.run_path(str(ROOT / "benchmarks" / "html_report.py"))["generate"]


def page_of(tmp_path, code, **options):
    page = Page(pages.of_run(pages.record(tmp_path, code, **options)))
    page.check_against_plotly()
    return page


def call(*arguments):
    return commands.main([*map(str, arguments)], standalone_mode=False)


def test_a_finding_has_its_line_its_fix_and_its_plot(tmp_path):
    page = page_of(tmp_path, "optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)\n" + LOOP)
    (finding,) = Reader(next(tmp_path.iterdir())).read().findings
    for words in (finding.message, finding.location.source, finding.fix, *finding.details, *finding.subjects):
        assert " ".join(words.split()) in page.text
    assert "<b>model.0.weight</b>" in page.plot("Update", "finding-1")["layout"]["yaxis"]["labelalias"].values()
    assert page.plot("Loss")["layout"]["shapes"][0]["x0"] == finding.step
    assert set(page.rows("Update")["model.0.weight"]) == {"stepped by no optimizer"}


def test_the_figures_are_those_of_the_run(tmp_path):
    code = f"""
        import json
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD([dict(params=[model[2].weight]), dict(params=[model[2].bias], lr=0.01)], lr=0.1)
        scaler, seen = torch.amp.GradScaler("cpu"), []
        for x, y in batches[:8]:
            optimizer.zero_grad()
            loss, before = loss_fn(model(x), y), model[2].weight.detach().clone()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            moved = (model[2].weight - before).norm() / before.norm()
            seen.append([loss.item(), model[2].weight.grad.norm().item(), moved.item()])
        with open({str(tmp_path / "seen")!r}, "w") as file:
            json.dump(seen, file)
    """
    page = page_of(tmp_path, code)
    losses, norms, ratios = zip(*json.loads((tmp_path / "seen").read_text()), strict=True)
    assert page.plot("Loss")["data"][0]["y"] == pytest.approx(losses, rel=1e-4)
    assert page.rows("Gradient")["model.2.weight"] == pytest.approx(norms, rel=0.02)
    assert page.rows("Update")["model.2.weight"] == pytest.approx(ratios, rel=0.02)
    assert [set(trace["y"]) for trace in page.plot("Learning rate")["data"]] == [{0.1}, {0.01}]
    assert page.rows("Gradient")["model.0.bias"] == page.rows("Update")["model.0.bias"] == ["frozen"] * 8
    assert "Frozen on every measured step (2 parameter tensors): model.0.weight to model.0.bias" in page.text


def test_networks_that_take_turns_do_not_look_stuck(tmp_path):
    code = """
        other = nn.Linear(8, 3)
        second = torch.optim.SGD(other.parameters(), lr=0.01)
        for x, y in batches[:10]:
            train_on(x, y)
            second.zero_grad()
            loss_fn(other(x), y).backward()
            second.step()
        for x, y in batches[10:]:
            train_on(x, y)
    """
    page = page_of(tmp_path, code)
    assert len(page.plot("Loss")["data"]) == 2
    assert [trace["x"][-1] for trace in page.plot("Learning rate")["data"]] == [50, 20]
    for title in ("Gradient", "Update"):
        assert all(isinstance(cell, float) for row in page.rows(title).values() for cell in row[:8])


def test_an_optimizer_inside_backward_has_both_maps(tmp_path):
    code = """
        optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
        def step(p):
            optimizers[p].step()
            optimizers[p].zero_grad()
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(step)
        for x, y in batches[:6]:
            loss_fn(model(x), y).backward()
    """
    page = page_of(tmp_path, code)
    for title in ("Gradient", "Update"):
        assert [[type(cell) for cell in row] for row in page.rows(title).values()] == [[float] * 6] * 4


def test_a_run_that_is_nan_from_the_start_has_a_page(tmp_path):
    page = page_of(tmp_path, "inputs.fill_(float('nan'))\n" + LOOP)
    assert "NaN or infinite on 40 steps, first on step 1" in page.text
    assert set(page.rows("Gradient")["model.0.weight"]) == {"NaN or infinite"}


def test_a_long_run_stays_small_and_keeps_what_stands_out(tmp_path):
    without_gradient = generate(tmp_path, parameters=200, steps=20_000, measured_every=40)
    (series,) = (series_reader.read_series(path) for _, path in series_reader.find_traces([tmp_path]))
    assert len(series.layers) <= 128 + 2 * math.isqrt(20_000) + 2
    assert {10_000, 15_000} <= {each.step for each in series.layers}
    source = pages.of_run(tmp_path)
    page = Page(source)
    every, _, crosses = page.plot("Loss")["data"]
    assert len(source) < 6_000_000 and len(every["x"]) <= 1500
    assert every["x"][every["y"].index(max(every["y"]))] == 10_000 and crosses["x"] == [15_000]
    assert f"No gradient on every measured step (1 parameter tensor): {without_gradient}" in page.text
    assert [trace["line"]["color"] for trace in page.plot("Gradient")["data"][1:]] == ["--idle", "--broken"]


def test_spikes_between_the_readings_of_a_very_long_run_are_kept(tmp_path):
    file, first = trace_writer.TraceWriter(tmp_path, None), trace_writer.DENSE_STEPS + 1
    odd = {first + 10: 50.0, first + 1000: math.inf}
    for step in range(first, first + 2000):
        file.reading(step, odd.get(step, 1.0), None, None, 7)
    file.end(step)
    losses = series_reader.read_series(next(tmp_path.iterdir())).losses[7]
    assert len(losses) < 520 and {step: loss for step, loss in losses.items() if loss != 1} == odd


def test_a_thousand_ranks_stay_small_and_the_slow_one_shows(tmp_path):
    generate(tmp_path, parameters=10, steps=20, ranks=1024)
    source = pages.of_run(tmp_path)
    page = Page(source)
    page.check_against_plotly()
    assert len(source) < 5_500_000
    assert "These are 16 of 1,024" in page.text and "ranks 0-1023" in page.text and "rank 682 20" in page.text
    loading = page.plot("Step time by rank")["data"][0]
    assert loading["x"][loading["y"].index(max(loading["y"]))] == 682


def test_a_record_that_is_cut_or_damaged_has_a_page(tmp_path):
    folder = pages.record(tmp_path, "batches = batches[:4]\n" + LOOP)
    (path,) = folder.glob("trail-*")
    whole = path.read_bytes()
    entries = [json.loads(line) for line in whole.splitlines()]
    broken = [
        "".join(
            json.dumps({key: value if key == "kind" or at % 2 else junk for key, value in each.items()}) + "\n"
            for at, each in enumerate(entries, 1)
        ).encode()
        for junk in (None, "x", [], -1)
    ]
    for text in (b"", whole[:40], whole[: len(whole) // 2], whole[:-20], *broken):
        path.write_bytes(text)
        assert "Backward passes" in pages.of_run(folder)


@pytest.mark.parametrize("sample", sorted(ROOT.glob("tests/*/samples/**/run.jsonl")), ids=lambda path: path.parent.name)
def test_older_records_have_pages(tmp_path, sample):
    call("report", shutil.copytree(sample.parent, tmp_path / "run"), "--html", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "Not checked" in page.text
    assert all(finding.fix in page.text for finding in Reader(sample.parent).read().findings)


def test_a_killed_run_has_its_plots(tmp_path):
    name = script(tmp_path, LOOP + "import os\nos.kill(os.getpid(), 9)\n")
    assert command_line(tmp_path, "run", "--html", "page.html", name).returncode == -9
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "ended by SIGKILL" in page.text
    assert len(page.rows("Gradient")["model.0.weight"]) >= 10 and page.plot("Memory through")


def test_the_memory_page_draws_the_peak_that_it_names(tmp_path):
    code = "for _ in range(3):\n    train_on(inputs, labels)\n"
    folder = pages.record(tmp_path, code, profile=True, budget=100_000)
    record = dataclasses.replace(Reader(folder).read(), profiled=True)
    page, (device,) = Page(html.of_run(record, {}, folder)), record.processes[0].profile.devices
    page.check_against_plotly()
    traces = {trace["name"]: trace for trace in page.plot("Memory through")["data"]}
    assert max(traces["in all"]["y"]) == pytest.approx(device.peak, rel=1e-4) and "budget" in traces
    assert all(remedy.action in page.text for remedy in device.remedies)


def test_odd_characters_are_spelled_out():
    source = html.of_sweep(Sweep("caf\udce9\x1b\u202e"))
    assert r"caf\udce9\x1b\u202e" in Page(source).text and source.encode()


def test_the_backend_page_needs_no_script():
    row = Row("<i>add</i>", "wrong", "layout", ["float32"], ["self transposed"], ["add"], "3 are wrong", ["if dense"])
    page = Page(html.of_sweep(Sweep("mps", "2.13", operators=[row.operator], refused={"fft": ["float16"]}, rows=[row])))
    assert "1 mismatch on mps" in page.text and "<i>add</i>" in page.text
    assert "These cases raise in float16 fft" in page.text
    assert not page.tags & {"script", "i"}


@pytest.mark.parametrize("command", ["run", "memory", "report", "backend", "compare"])
def test_a_path_that_cannot_be_written_is_refused_first(tmp_path, command):
    rest = {"run": ["x.py"], "memory": ["x.py"], "report": [tmp_path], "backend": [], "compare": ["a", "b"]}[command]
    with pytest.raises(click.UsageError, match=r"cannot write .*page.html"):
        call(command, "--html", tmp_path / "nowhere" / "page.html", *rest)
    with pytest.raises(click.UsageError, match="--json and --html would both write"):
        call(command, "--html", tmp_path / "page", "--json", tmp_path / "page", *rest)
    assert not list(tmp_path.iterdir())


def test_nothing_is_imported_for_a_page_until_one_is_asked_for(tmp_path):
    code = "import sys, gradsleuth.cli.main; print({'jinja2', 'plotly'} & set(sys.modules))"
    assert python(tmp_path, "-c", code).stdout == "set()\n"


def test_every_plot_that_a_rule_can_declare_can_be_drawn():
    assert cards._DRAW.keys() == set(PlotKind)
