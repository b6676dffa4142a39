"""In a real browser, the pages draw their plots, fetch nothing, fit a phone, and show names as text."""

import pages
import pytest
from plotly.offline import get_plotlyjs
from programs import LOOP

from gradsleuth.comparison import runs
from gradsleuth.reports import html

NAME = "</script><b>&lt;$x$%{x}<a href='x'>"
PROGRAM = f"""
frozen = nn.Linear(8, 8).requires_grad_(False)
model = nn.Sequential(frozen, *model)
model.add_module({NAME!r}, nn.Linear(3, 3))  # </script><img src=x onerror="document.title=1"><!--<script>
{LOOP}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pages.record(tmp_path_factory.mktemp("runs"), PROGRAM)


@pytest.fixture(scope="module")
def opened(tab, folder):
    (folder / "report.html").write_text(pages.of_run(folder), encoding="utf-8")
    tab.goto((folder / "report.html").as_uri())
    return tab


def drawn(canvas):
    canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
    canvas.and_(canvas.page.locator("[data-state=drawn]")).wait_for()
    return canvas


def test_plots_are_drawn_as_they_come_into_view(opened):
    canvases = opened.locator(".canvas").all()
    drawn(canvases[0])
    assert canvases[-1].get_attribute("data-state") is None
    assert len(canvases) == 8
    for canvas in canvases:
        assert drawn(canvas).locator(".trace, .hm image").count()
    assert not opened.errors and not opened.requests


def test_plotly_runs_unchanged_and_makes_no_request(opened):
    """A request that the page's security policy blocked would be in `errors`, and any other in `requests`."""
    for canvas in opened.locator(".canvas").all():
        drawn(canvas)
    is_unchanged = opened.locator("#plotly-source").text_content() == get_plotlyjs()
    assert is_unchanged  # If the comparison were here, a failure would make pytest diff megabytes.
    assert opened.evaluate("performance.getEntriesByType('resource').length") == 0
    assert not opened.errors and not opened.requests


def test_names_and_lines_stay_text(opened):
    assert NAME in opened.locator(".finding h3").first.inner_text()
    assert '<img src=x onerror="document.title=1"><!--<script>' in opened.locator(".finding").first.inner_text()
    assert opened.title().startswith("gradsleuth: ") and not opened.locator("main img").count()
    canvas = drawn(opened.locator("#layers .canvas").first)
    assert any(NAME in label for label in canvas.locator(".ytick text").all_text_contents())
    area = canvas.locator(".nsewdrag").bounding_box()
    opened.mouse.move(area["x"] + 5, area["y"] + area["height"] - 5, steps=2)
    assert f"{NAME}.bias" in canvas.locator(".hovertext").text_content()
    assert not canvas.locator("svg a").count()


def test_a_frozen_layer_has_a_colour_of_its_own(opened):
    reds_over_blues = drawn(opened.locator("#layers .canvas").first).evaluate("""async (canvas) => {
        const image = new Image();
        image.src = canvas.querySelector(".hm image").href.baseVal;
        await image.decode();
        const pixels = new OffscreenCanvas(image.width, image.height).getContext("2d");
        pixels.drawImage(image, 0, 0);
        return canvas.data[0].y.map((_, row, rows) => {
            const [red, , blue] = pixels.getImageData(20, (row + 0.5) * image.height / rows.length, 1, 1).data;
            return [canvas.data[0].text[row][0].includes("frozen"), red > blue];
        });
    }""")
    assert sorted(reds_over_blues) == [[False, False]] * 6 + [[True, True]] * 2


def test_it_follows_a_dark_theme_and_a_narrow_window(opened):
    canvas = drawn(opened.locator(".canvas").first)
    opened.emulate_media(color_scheme="dark")
    opened.set_viewport_size({"width": 360, "height": 700})
    canvas.locator('.main-svg[width^="3"][style*="rgb(24, 30, 39)"]').wait_for()
    for each in opened.locator(".canvas").all():
        drawn(each).locator('.main-svg[width^="3"]').first.wait_for()
    assert opened.evaluate("document.documentElement.scrollWidth") <= 360
    assert not opened.errors and not opened.requests


def test_a_comparison_draws(tab, folder, tmp_path):
    other = pages.record(tmp_path, PROGRAM.replace("train_on(x, y)", "train_on(2 * x, y)"))
    (tmp_path / "page.html").write_text(html.of_comparison(runs.compare(folder, other)), encoding="utf-8")
    tab.goto((tmp_path / "page.html").as_uri())
    assert [drawn(canvas).locator(".trace").count() for canvas in tab.locator(".canvas").all()] == [2, 1]
    assert not tab.errors and not tab.requests
