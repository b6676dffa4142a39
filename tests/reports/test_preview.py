"""How the batches of `gradsleuth batch` look in a terminal and on a page."""

import base64
import re
import zlib

from pages import Page
from rich.cells import cell_len

from gradsleuth.facts.data.previews import BatchPreview, BatchRemark, ImageGrid, Preview, TextInput, TextSample
from gradsleuth.reports import html, preview_text, text

HOSTILE = "<img src=x>\x1b]0;\u202e[bold]"


def batch_of(tokens, targets, padded):
    texts = [TextInput("ids", True, [], [TextSample("sample 1", tokens, targets, padded)])]
    return BatchPreview("Net", "train.py:3", True, 0, texts=texts)


def test_marks_need_no_colour_and_both_sides_line_up_with_wide_characters():
    batch = batch_of(["问题", " is", "\n", "<pad>"], [None, "\n", "答", None], [False, False, False, True])
    lines = text.plain(preview_text.report(Preview([batch], [batch]), 80)).splitlines()
    left = [line.partition("│")[0] for line in lines if "│" in line]
    assert {*map(cell_len, left)} == {39}
    assert [line.rstrip() for line in left[-3:]] == [
        r"input  问题 ·is \n <pad>",
        r"target      \n  答",
        r"       ---- ^^^ ^^ ~~~~~",
    ]


def test_a_long_sample_loses_only_the_middle_of_each_run():
    tokens = [f"t{i}" for i in range(2000)] + ["<pad>"] * 50
    batch = batch_of(tokens, [None] * 1000 + ["x"] * 1000 + [None] * 50, [False] * 2000 + [True] * 50)
    shown = text.plain(preview_text.report(Preview([batch])))
    assert {"t0", "t999", "t1000", "t1999"} <= {*shown.split()} and "t500" not in shown
    assert shown.count("(976 more)") == 2 and shown.count("<pad>") == 1 and "(49 more)" in shown


def test_the_users_text_stays_text_wherever_it_is_shown():
    batch = batch_of([HOSTILE], [HOSTILE], [False])
    batch.remarks = [BatchRemark(HOSTILE)]
    batch.grids = [ImageGrid(HOSTILE, 1, 1, [base64.b64encode(b"abc").decode()], [HOSTILE], "")]
    preview = Preview([batch], notes=[HOSTILE])
    bundle = html.for_notebook(preview)
    for source in (html.of_preview(preview, ["python", HOSTILE]), bundle["text/html"]):
        assert "<img src=x" not in source and not re.search("[\x1b\u202e]", source)
        assert "<img src=x>" in Page(source).text and "script" not in Page(source).tags
    assert not re.search("[\x1b\u202e]", bundle["text/plain"])


def test_an_image_has_its_own_pixels_in_half_blocks_and_on_the_page():
    pixels = b"\xff\0\0" * 2 + b"\0\0\xff" * 2
    grid = ImageGrid("x", 2, 2, [base64.b64encode(pixels).decode()], ["7 horse"], "1 of 1")
    preview = Preview([BatchPreview("Net", "", True, 0, grids=[grid])])
    lines = preview_text.report(preview, pictures=True)
    rows = [line[0][1] for line in lines if line and line[0][0] == "▀"]
    assert rows == ["#ff0000 on #ff0000"] * 4 + ["#ff0000 on #0000ff"] + ["#0000ff on #0000ff"] * 4
    assert "7 horse" in text.plain(lines) and "▀" not in text.plain(preview_text.report(preview))
    png = base64.b64decode(re.search('png;base64,(.*?)"', html.of_preview(preview, []))[1])
    assert zlib.decompress(png.partition(b"IDAT")[2]) == b"\0" + pixels[:6] + b"\0" + pixels[6:]
