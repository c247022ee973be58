"""The pages that `--html` writes, in Chromium."""

import math
import re
import time
from pathlib import Path

import pytest
from support.browser import MARKUP, plot, pointer, resize, zoom_by_dragging
from support.fake_record import LONG_AGO, command
from support.monitoring import eventually

from otel_train._internal.core.facts import Script
from otel_train._internal.core.learning.notes import Look, Norms
from otel_train._internal.core.pending import Numbers


@pytest.fixture
def opened(browser, tmp_path):
    def open_page(*arguments, name="report", view=""):
        command(name, *arguments, "--html", "page.html")
        browser.get("about:blank")
        browser.get((tmp_path / "page.html").as_uri() + view)
        return lambda selector: browser.find_elements("css selector", selector)

    yield open_page
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def learns(fake, values=(0.9, 0.7, 0.8), name="val_loss"):
    for value in values:
        fake.emit.gradient_norm(value, False)
        fake.train(10, loss=value / 2, tokens=64).log({name: value}).save_file(f"{fake.path.parent.name}-{value}.pt")
    return fake


def test_a_record_of_the_first_release_has_every_plot_with_anomalies_and_checkpoints_marked(opened, browser):
    find = opened(Path(__file__).parents[1] / "records" / "version_1")
    assert find(".finding h2")[0].text == "Diverged at step 33"
    titles = [each.get_attribute("aria-label") for each in find("figure:has(.main-svg)")]
    assert titles[0] == "Loss"
    assert titles[-6:] == ["Throughput", "MFU", "GPU utilisation", "GPU memory", "GPU power", "Ranks"]
    marks = dict(plot(browser, "Loss", "p.data.slice(1).map((each) => [each.name, each.x.length])"))
    assert marks == {"checkpoint": 4, "anomaly": 2}


def test_the_losses_share_a_plot_that_can_be_hovered_zoomed_and_redrawn(opened, browser, rank):
    learns(rank()).end()
    find = opened()
    assert [each.text for each in find("figure h2")][:3] == ["Loss", "Learning rate", "Gradient norm"]
    assert [each.text for each in find(".legendtext")] == ["loss", "val_loss", "checkpoint", "best checkpoint"]
    pointer(browser, find("[aria-label=Loss] .trace:nth-child(2) .point")[1]).perform()
    assert eventually(lambda: find(".hovertext"))[0].text == "val_loss0.7 at step 20"

    zoom_by_dragging(browser)
    eventually(lambda: plot(browser, "Learning rate", "p.layout.xaxis.range")[0] > 10)
    assert plot(browser, "Loss", "p.layout.xaxis.range") == plot(browser, "Gradient norm", "p.layout.xaxis.range")

    find("[name=log]")[0].click()
    assert plot(browser, "Loss", "p.layout.yaxis.type") == "log"
    for axis, expected in {"tokens": [640, 1280, 1920], "seconds": [10, 20, 30], "steps": [10, 20, 30]}.items():
        find(f"[value={axis}]")[0].click()
        assert plot(browser, "Loss", "p.data[1].x") == expected
    assert {each.get_attribute("data-title")[:4] for each in find(".modebar-btn")} == {"Zoom", "Pan", "Rese", "Down"}


def test_a_double_click_on_a_name_shows_only_its_curve_and_another_shows_all(opened, browser, rank):
    learns(rank()).end()
    find = opened()
    for expected in ["legendonly", True], [True, True]:
        browser.execute_script(
            "const p = arguments[0]; p.emit('plotly_legenddoubleclick', {curveNumber: 1, data: p.data})",
            find(".drawing")[0],
        )
        assert plot(browser, "Loss", "p.data.slice(0, 2).map((each) => each.visible)") == expected


def test_the_layers_are_a_map_by_steps_and_their_names_stay_text(opened, browser, rank):
    fake, names = rank(), ["embed", "<a href='//example.org'>layers.0</a>"]
    for step in range(1, 5):
        look = Look(0, step, False, False, blocks := dict.fromkeys(names, 1), blocks)
        for figure, values in enumerate([[step, 10 * step], [2, 4], [1, 1]]):
            (numbers := Numbers()).values, numbers.ready = values, True
            look.norms.append(Norms(figure, numbers, names, [1, 1]))
        fake.emit.note(look)
        fake.train(1)
    fake.end()
    find = opened()
    assert plot(browser, "Gradient norm by layer", "p.data[0].customdata") == [[1, 2, 3, 4], [10, 20, 30, 40]]
    assert plot(browser, "Update ratio by layer", "p.data[0].customdata") == [[0.5] * 4, [0.25] * 4]
    assert sorted(each.text for each in find("[aria-label='Weight norm by layer'] .ytick") if each.text) == sorted(
        names
    )


def test_a_run_of_a_comparison_can_be_toggled(opened, browser, rank):
    learns(rank(id="first", price_per_hour=36)).end()
    learns(rank(id="second", at=50, price_per_hour=36), [0.6, 0.5]).end()
    find = opened("--metric", "val_loss", name="compare")
    assert plot(browser, "val_loss", "p.data.map((each) => each.y)") == [[0.6, 0.5], [0.9, 0.7, 0.8]]
    assert find("#runs tr")[2].text.split("\n") == [
        "2. toy from 11-14 22:13:20",
        "only",
        "healthy 0.7 0.8 20.0 s, step 20 0.20 USD",
    ]
    find("[data-run]")[0].click()
    assert [len(find(f"[aria-label={title}] .scatterlayer .trace")) for title in ("val_loss", "loss")] == [1, 1]


def test_a_restarted_job_is_readable_in_light_and_dark_and_on_a_phone(opened, browser, rank):
    rank().train(20).checkpoint().train(5)
    rank(id="b", at=100, start_step=20).load().train(20).end()
    find = opened()
    assert "goodput of 33%" in find("#job h2")[0].text
    assert plot(browser, "Loss", "p.data.map((each) => [each.name, each.x[0]])") == [
        ["loss", 1],
        ["thrown away", 20],
        ["checkpoint", 20],
        ["restart", 20],
    ]

    def brightness(selector, name):
        read = "return getComputedStyle(document.querySelector(arguments[0]))[arguments[1]]"
        colour = browser.execute_script(read, selector, name)
        return sum(float(part) for part in colour[colour.index("(") + 1 : -1].split(",")[:3]) / 3

    for scheme in "dark", "light":
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        card = brightness("figure", "backgroundColor")
        assert (card > 200) if scheme == "light" else (card < 50)
        eventually(lambda card=card: brightness(".main-svg", "backgroundColor") == card)
        assert min(abs(card - brightness(*ink)) for ink in ((".xtick text", "fill"), ("h1", "color"))) > 120
    resize(browser, 380)
    eventually(lambda: browser.execute_script("return document.documentElement.scrollWidth") <= 380)


def test_64_ranks_have_a_row_each_and_a_live_run_has_its_curves(opened, browser, rank):
    for number in range(64):
        rank(rank=number, ranks=64, at=time.time() - LONG_AGO - 30).train(30, data=0.5 * (number == 41))
    find = opened()
    assert "running for" in find("header")[0].text
    assert re.search(r"written at \d{4}-.* UTC, while the training was running", find("#written")[0].text)
    assert plot(browser, "Loss", "p.data[0].x") == list(range(1, 31))
    rows = plot(browser, "Ranks", "p.data[0].z.map((row) => row[3])")
    assert (len(rows), rows.index(max(rows))) == (64, 41)


def test_the_verdict_and_the_tables_read_with_scripts_off(opened, browser, rank):
    learns(rank()).end()
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        find = opened()
        assert (find(".main-svg"), find(".finding h2")[0].text[:7]) == ([], "Healthy")
        assert "val_loss 0.8 0.7 at step 20" in find("#values")[0].text
        assert not find("#plots")[0].is_displayed()
    finally:
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})


def test_markup_in_a_name_or_a_path_stays_text(opened, browser, rank):
    metric = "val loss <a href='//example.org'>%{x}</a> &amp; </script>"
    for fake in rank(id="other", name=MARKUP), rank(id=MARKUP, name=MARKUP, at=99):
        fake.run.script = Script({MARKUP: f"{MARKUP}{fake.path}"})
        fake.train(9).log({metric: 1, "val_loss": 1}).save_file(MARKUP).train(1, loss=math.nan).end()
    find = opened()
    assert (find("h1")[0].text, browser.title) == (MARKUP, f"{MARKUP}: Diverged at step 10")
    assert MARKUP in find("#anomalies")[0].text
    for name in "report", "compare":
        opened("--metric", metric, name=name)
        pointer(browser, find(".point")[0]).perform()
        assert (find("img, main a"), browser.execute_script("return window.ran")) == ([], None)
        assert metric in [each.get_attribute("aria-label") for each in find("figure")]
    assert MARKUP in eventually(lambda: find(".hovertext"))[0].text


def test_the_y_axis_follows_the_zoom_and_leaves_out_what_was_thrown_away(opened, browser, rank):
    rank().train(20, loss=2).checkpoint().train(5, loss=1e9).end("interrupted", "SIGTERM")
    rank(id="b", at=100, start_step=20).load().train(20, loss=1).train(2, loss=1e35).end()
    find = opened()
    assert plot(browser, "Loss", "p.layout.yaxis.range")[1] > 1e35
    find = opened(view="#x=steps~10~39")
    assert plot(browser, "Loss", "p.layout.yaxis.range")[1] == pytest.approx(2, rel=0.1)
    assert plot(browser, "Loss", "p.data[0].x") == list(range(1, 43))
    find("[name=reset]")[0].click()
    assert plot(browser, "Loss", "p.layout.yaxis.range")[1] > 1e35


def test_the_zoom_the_hidden_curves_and_negative_values_outlast_another_axis_or_scale(opened, browser, rank):
    fake = rank()
    for step in range(1, 101):
        fake.train(1, seconds=2, loss=step - 50.5).log({"val_loss": 1})
    fake.end()
    find = opened(view="#x=steps~40~60")
    pointer(browser, find(".legendtoggle")[1]).click().perform()
    eventually(lambda: plot(browser, "Loss", "p.data[1].visible") == "legendonly")
    find("[value=seconds]")[0].click(), find("[name=log]")[0].click()
    for _ in "as chosen", "from the link":
        assert plot(browser, "Loss", "[p.layout.xaxis.range, p.data[1].visible]") == [[80, 120], "legendonly"]
        assert len(find("[aria-label=Loss] .scatterlayer .trace .point")) == 100
        (low, high), placed = plot(browser, "Loss", "[p.layout.yaxis.range, p.data[0].y]")
        assert low < placed[39] < 0 < placed[59] < high
        browser.refresh()


def test_a_smoothed_curve_is_the_mean_and_not_the_middle_of_what_the_thinning_has_kept(opened, browser, rank):
    fake = rank()
    for step in range(1, 6001):
        fake.step(0.001, loss=11 if step % 10 == 0 else 1)
        if step % 100 == 0:
            fake.tick()
    fake.end()
    opened(view="#smooth=5")
    assert plot(browser, "Loss", "p.data[1].y.slice(-20)") == pytest.approx([2] * 20, rel=0.01)


def test_a_sweep_has_a_legend_and_its_diverged_run_neither_wins_nor_flattens_the_others(opened, browser, rank):
    for at, (lr, values) in enumerate({0.1: [0.9, 0.7], 0.2: [0.8, 0.6], 9.0: [0.1, 1e20]}.items()):
        fake = rank(id=str(at), at=100 * at)
        fake.run.script = Script({"lr": lr})
        learns(fake, values).train(int(lr > 1), loss=math.nan).end()
    find = opened("--metric", "val_loss", name="compare")
    labels = ["1. toy lr=0.2", "2. toy lr=0.1", "3. toy lr=9 (diverged)"]
    assert [each.text for each in find(".main .legendtext")] == labels
    assert plot(browser, "val_loss", "p.layout.yaxis.range")[1] < 1
    find("[data-only]")[3].click()
    assert plot(browser, "val_loss", "p.data.map((each) => each.visible)") == [False, False, True]
    assert plot(browser, "val_loss", "p.layout.yaxis.range")[1] > 1e20
    resize(browser, 380)
    eventually(lambda: browser.execute_script("return document.documentElement.scrollWidth") <= 380)
    lines = """return [...document.querySelectorAll('td:not(:first-child)')].map((cell) => {
        const text = document.createRange(); text.selectNodeContents(cell); return text.getClientRects().length })"""
    assert max(browser.execute_script(lines)) == 1
