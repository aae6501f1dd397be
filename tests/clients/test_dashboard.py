import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.clients.test_page import MARKUP, QUIET
from tests.helpers import write_jsonl
from tests.jobs.run_folders import dashboard_url, losses, save_config, save_score, start_run
from tokenmill_jobs.dashboard import runs

NAME = "<img src=x onerror=alert(1)> &run=#"
# Keeps each plot that the page makes, so that a test can ask what is drawn.
WATCH_PLOTS = """
window.plots = [];
const construct = (real, options) => plots[plots.push(new real(...options)) - 1];
addEventListener("load", () => { uPlot = new Proxy(uPlot, { construct }); });
"""


@pytest.fixture
def page(monkeypatch):
    """Fails on a script's error, a breach of the page's policy, or a request to elsewhere."""
    monkeypatch.setattr(runs, "_LOCAL_LISTING_SECONDS", 0)
    fetched, errors = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.add_init_script(WATCH_PLOTS)
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        expect.set_options(timeout=20_000)
        yield page
        assert all(url.startswith(fetched[0]) for url in fetched)
    assert [e for e in errors if not re.search("ERR_CONNECTION|Failed to fetch", str(e))] == []


def chart(page, title):
    return page.get_by_role("figure", name=title, exact=True)


def drawn(page, title):
    """The scale, and each run's highs, lows and line."""
    return chart(page, title).evaluate("""figure => {
        const { data, scales: { y } } = plots.findLast((plot) => figure.contains(plot.root));
        const series = data.slice(1).map((values) => values.filter((value) => value != null));
        return { series, isLog: y.distr === 3, top: y.max };
    }""")


def point_at(page, title, share):
    area = chart(page, title).locator(".u-over")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=3)


def test_runs_are_compared_and_their_text_stays_text(page, tmp_path):
    extras = [
        {"step": 9, "loss": 4.0, "samples": ["earlier"], "expert_load": [[0.5, 0.5], [0.5, 0.5]]},
        {"step": 10, "loss": 4.0, "samples": [MARKUP], "expert_load": [[0.5, 0.5], [0.9, 0.1]]},
    ]
    start_run(tmp_path / NAME, [*losses(1, 8, 4.0), *extras])
    start_run(tmp_path / "plain", [row | {MARKUP: -1} for row in losses(1, 10, 2.0)])
    save_config(tmp_path / NAME, 10, train={"steps": 10, "optimizer": MARKUP})
    save_config(tmp_path / "plain", 10, train={"steps": 10, "optimizer": "muon"})
    save_score(tmp_path / "plain", 5, "<b>quiz", 0.25)
    save_score(tmp_path / "plain", 10, "<b>quiz", 0.5)
    with dashboard_url(tmp_path) as url:
        page.goto(url)
        expect(chart(page, "loss").locator(".latest span")).to_have_text(["4", "2"])
        expect(chart(page, MARKUP)).to_be_visible()
        point_at(page, "loss", 0.3)
        expect(page.get_by_role("tooltip")).to_have_text(f"{NAME}4step 3plain2step 3")

        expect(page.locator("#configs td")).to_have_text([MARKUP, "muon"])
        page.get_by_label("equal keys too").check()
        expect(page.locator("#configs td")).to_have_text(["10", "10", MARKUP, "muon"])
        expect(page.locator("#scores td")).to_have_text("0.5 0.375–0.625")  # noqa: RUF001
        assert drawn(page, "<b>quiz accuracy")["series"][2] == [0.25, 0.5]

        heat = page.locator("#expert_load canvas")
        heat.hover(position={"x": 5, "y": heat.bounding_box()["height"] - 5})
        expect(page.get_by_role("tooltip")).to_contain_text("layer 1, expert 090% of the load")
        pixels = heat.evaluate("c => [...c.getContext('2d').getImageData(0, 1, 2, 1).data]")
        assert pixels[0] > pixels[2] and pixels[4] < pixels[6]  # red, then blue
        expect(page.locator("#samples p")).to_have_text(MARKUP)
        assert (page.locator("img").count(), page.title()) == (0, "tokenmill dashboard")
        page.locator("#samples input").fill("0")
        expect(page.locator("#samples p")).to_have_text("earlier")

        page.get_by_role("checkbox", name=NAME).uncheck()
        expect(chart(page, "loss").locator(".latest span")).to_have_text(["2"])
        expect(page.locator("#samples")).to_be_hidden()
        page.get_by_label("Filter charts").fill("QUIZ")
        expect(page.get_by_role("figure")).to_have_count(1)


def test_the_page_follows_new_runs_new_rows_and_a_resume(page, tmp_path):
    latest = chart(page, "loss").locator(".latest")
    with dashboard_url(tmp_path) as url:
        page.goto(url)
        expect(page.get_by_text("No runs here yet")).to_be_visible()
        metrics = start_run(tmp_path / "a")
        expect(page.get_by_text("no steps yet")).to_be_visible()
        metrics.append({"step": 1, "loss": 7.0, "samples": ["first"]})
        expect(latest).to_have_text("7")
        metrics.append({"step": 2, "loss": 6.0, "samples": ["second"]})
        expect(latest).to_have_text("6")
        expect(page.locator("#samples p")).to_have_text("second")
        start_run(tmp_path / "a", losses(2, 3, 5.0), resumed_step=1)
        expect(latest).to_have_text("5")
        assert drawn(page, "loss")["series"][2] == [7, 5, 5]
        expect(page.locator("#samples p")).to_have_text("first")
    expect(page.get_by_role("status")).to_contain_text("Cannot refresh")
    expect(latest).to_have_text("5")


def test_a_spike_survives_smoothing_and_zooming_finds_its_step(page, tmp_path):
    rows = [{"step": n, "loss": 1 + n % 2, "margin": n % 3 - 2} for n in range(1, 20_001)]
    rows[9_999]["loss"] = 900
    write_jsonl(tmp_path / "metrics.jsonl", rows)
    with dashboard_url(tmp_path) as url:
        page.goto(url)
        page.get_by_label("Smoothing").fill("0")
        rough = max(drawn(page, "loss")["series"][2])
        page.get_by_label("Smoothing").fill("1")
        high, _, line = drawn(page, "loss")["series"]
        assert max(line) < rough / 5 and max(high) == 900 < drawn(page, "loss")["top"]
        page.get_by_label("Clip outliers").check()
        assert drawn(page, "loss")["top"] < 5
        page.get_by_label("Log scale").check()
        assert drawn(page, "loss")["isLog"] and not drawn(page, "margin")["isLog"]

        page.get_by_label("Smoothing").fill("0")
        point_at(page, "margin", 0.48)
        page.mouse.down()
        point_at(page, "margin", 0.52)
        page.mouse.up()
        expect(page.locator("#unzoom")).to_have_text(re.compile(r"Steps 9,\d+ to 10,\d+"))
        expect(chart(page, "loss").locator(".latest")).to_have_text(re.compile("^[12]$"))
        assert set(drawn(page, "loss")["series"][2]) == {1, 2, 900}
        page.mouse.dblclick(
            *chart(page, "loss").evaluate("f => [f.offsetLeft + 99, f.offsetTop + 99]")
        )
        expect(chart(page, "loss").locator(".latest")).to_have_text("1.5")

        page.get_by_label("Theme").select_option("Dark")
        page.reload()
        expect(page.get_by_label("Log scale")).to_be_checked()
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 24)")


def test_of_many_runs_the_newest_are_shown_and_the_rest_on_request(page, tmp_path):
    for number in range(10):
        start_run(tmp_path / f"run-{number}", losses(1, 2, number))
        os.utime(tmp_path / f"run-{number}/metrics.jsonl", (1, 1 + number))
    latest = chart(page, "loss").locator(".latest span")
    with dashboard_url(tmp_path) as url:
        page.goto(url)
        expect(latest).to_have_text(list("23456789"))
        page.get_by_role("checkbox", name="run-0").check()
        expect(latest).to_have_text(list("023456789"))
        assert len(set(latest.evaluate_all("all => all.map(e => getComputedStyle(e).color)"))) == 9
