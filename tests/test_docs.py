"""The manual's links lead somewhere, and its commands and examples work."""

import re
import shlex
import shutil

import click
import pytest
from programs import ROOT, command_line, environment, python

from gradsleuth import _project
from gradsleuth.cli.main import commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = [page.name for page in PAGES]
COMMANDS = {name: commands.get_command(None, name) for name in commands.list_commands(None)}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=NAMES)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
    broken = [
        (file, anchor)
        for file, anchor in links
        if not (target := page.parent / (file or page.name)).exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


@pytest.mark.parametrize("page", [*PAGES, *sorted((ROOT / "examples").glob("*.py"))], ids=lambda page: page.name)
def test_every_command_has_the_options_that_are_shown(page):
    shown = re.findall(r"(?:^|`)gradsleuth (\w+) ([^`#\n]*)", page.read_text(encoding="utf-8"), re.M)
    for name, rest in ((name, rest) for name, rest in shown if name in COMMANDS):
        options = [each for each in COMMANDS[name].params if isinstance(each, click.Option)]
        known = {"--help", *(flag for option in options for flag in (*option.opts, *option.secondary_opts))}
        assert set(re.findall(r"--[a-z-]+", re.sub('".*?"', "", f" {rest}").partition(" -- ")[0])) <= known, (
            name,
            rest,
        )


def test_every_option_of_run_is_in_the_manual():
    usage = (ROOT / "docs" / "usage.md").read_text(encoding="utf-8")
    options = COMMANDS["run"].params
    assert not [
        each.name for each in options if not any(f"`{flag}" in usage for flag in each.opts + each.secondary_opts)
    ]


@pytest.mark.parametrize("block", blocks("ci.md", "sh"), ids=["fail-on", "stop-on"])
def test_the_commands_for_ci_fail_on_their_examples(tmp_path, block):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    result = command_line(tmp_path, *shlex.split(block)[1:])
    assert result.returncode == 1
    assert ("::error " if "--github" in block else "stopped early, because of update/") in result.stderr


def test_the_example_of_the_fixture_passes(tmp_path):
    (tmp_path / "test_example.py").write_text(blocks("ci.md", "python")[0])
    env = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 passed" in python(tmp_path, "-m", "pytest", "-p", "gradsleuth._pytest_plugin", env=env).stdout


def test_the_example_of_the_settings_is_read_and_every_key_is_listed(tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks("settings.md", "toml")[0])
    assert _project.settings(tmp_path)["fail-on"] == "error"
    assert all(f"`{key}`" in (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") for key in _project.KEYS)
