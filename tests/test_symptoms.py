"""The outputs that docs/symptoms.md quotes still fit the examples and the rules."""

import re

from programs import ROOT

PAGE = (ROOT / "docs" / "symptoms.md").read_text(encoding="utf-8")


def test_each_quoted_line_is_in_its_example():
    quotes = re.findall(r"--> (examples/\w+\.py):(\d+).*\n *\d+ \| (.*)", PAGE)
    assert len(quotes) == len(re.findall(r"^ *\d+ \| ", PAGE, re.M)) > 0
    edits = dict(re.findall(r"^\$ sed -i 's\|(.*)\|(.*)\|' ", PAGE, re.M))
    for file, number, quoted in quotes:
        line = (ROOT / file).read_text(encoding="utf-8").splitlines()[int(number) - 1]
        assert quoted in {line, *(line.replace(old, new) for old, new in edits.items())}, (file, number)


def test_each_command_is_the_one_that_its_example_gives():
    commands = re.findall(r"^\$ (gradsleuth .* (examples/\w+\.py))$", PAGE, re.M)
    assert commands
    assert not [command for command, file in commands if command not in (ROOT / file).read_text(encoding="utf-8")]


def test_each_quoted_rule_exists():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "rules").glob("*.md"))
    quoted = set(re.findall(r"^(?:error|warning|note)\[(.*?)\]", PAGE, re.M))
    assert quoted
    assert quoted <= set(re.findall(r"^## (\S+)$", manual, re.M))
