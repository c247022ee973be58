"""Real trainings, watched in Chromium."""

import json
import math
import shutil
import time
from pathlib import Path

import pytest
from support.browser import MARKUP, plot, pointer, resize, text_of, zoom_by_dragging
from support.fake_record import LONG_AGO, FakeRank, command, report_of
from support.launchers import LOOPBACK, NO_EXPORT, forking_torchrun
from support.monitoring import eventually

from otel_train._internal.core.facts import Script

pytestmark = pytest.mark.any_release
TRAINING = Path(__file__).with_name("training.py")
UNTIL_TOLD = """
    import os, time, otel_train
    for step in otel_train.step_iterator(range(1, 10**6)):
        otel_train.log(loss=1 / step)
        time.sleep(0.02)
        if os.path.exists("stop"):
            break
    print(step)
"""


@pytest.fixture
def find(browser):
    yield lambda selector: browser.find_elements("css selector", selector)
    logged = browser.get_log("browser")
    browser.get("about:blank")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert [each for each in logged if each["source"] != "network"] == []


def test_a_run_is_followed_to_its_end_and_the_readers_zoom_stays(browser, find, serve, start_script, tmp_path):
    browser.get(serve())
    assert "There is no run here yet" in text_of(browser, "main")
    training = start_script(UNTIL_TOLD, **NO_EXPORT)
    eventually(lambda: "running" in text_of(browser, "#runs"))
    browser.get(browser.execute_script("return document.querySelector('#runs a').href"))
    eventually(lambda: find("[aria-label=Loss] .nsewdrag"))
    zoom_by_dragging(browser)
    eventually(lambda: "x=steps" in browser.current_url)
    zoom, seen = plot(browser, "Loss", "[p.layout.xaxis.range, p.data[0].x.length]")
    eventually(lambda: plot(browser, "Loss", "p.data[0].x.length") > seen)
    (tmp_path / "stop").touch()
    steps = int(training.outcome(0).stdout)
    eventually(lambda: "completed after" in text_of(browser, "header"))
    assert plot(browser, "Loss", "[p.layout.xaxis.range, p.data[0].x.at(-1)]") == [pytest.approx(zoom), steps]
    shutil.rmtree(tmp_path / ".otel-train")
    eventually(lambda: "has been deleted" in text_of(browser, "#notice"))


def test_a_resumed_job_of_two_ranks_is_one_job_with_one_numbering(browser, find, serve, run_script):
    """Plain SGD has no step count, so the second attempt counts from 1."""
    options = {"launcher": forking_torchrun(2), "OTEL_TRAIN_PRICE_PER_HOUR": "3600", **LOOPBACK, **NO_EXPORT}
    first = run_script(TRAINING, "--steps", "240", code=1, STOP_AT="130", **options)
    second = run_script(TRAINING, "--steps", "240", **options)
    printed = [
        json.loads(line) for each in (first, second) for line in each.stdout.replace("}{", "}\n{").split("\n") if line
    ]
    own = [each for each in printed if each["rank"] == 0]
    validation = {int(step): value for each in own for step, value in each["val/loss"].items()}
    losses = {int(step): value for each in own for step, value in each["loss"].items()}
    found, best_step = report_of(), min(validation, key=validation.get)
    assert [found[key] for key in ("step", "planned_steps", "steps")] == [240, 240, 270]
    assert [found["scalars"]["val/loss"][key] for key in ("best", "best_step")] == pytest.approx(
        [validation[best_step], best_step]
    )
    last = sum(each["loss"].get("240", 0) for each in printed) / 2
    assert [found["loss"], found["scalars"]["loss"]["last"]] == pytest.approx([last] * 2, rel=1e-5)
    assert (Path(found["best_checkpoint"]["path"]).name, found["best_checkpoint"]["step"]) == ("s200.pt", 200)
    assert found["cost"] == pytest.approx(sum(report_of("--attempt", each)["cost"] for each in (1, 2)))

    browser.get(serve())
    (link,) = find("#runs a")
    link.click()
    drawn = plot(browser, "Loss", "p.data.map((each) => [each.name, each.x, each.y])")
    assert drawn[0][1:] == [list(losses), pytest.approx(list(losses.values()), rel=1e-5)]
    assert drawn[1][:2] == ["thrown away", list(range(100, 131))]
    assert [x for name, x, _ in drawn if name.startswith("best")] == [[200]]


def test_ticked_runs_are_compared_and_names_stay_text_on_a_phone(browser, find, serve, tmp_path):
    records = tmp_path / MARKUP.replace("/", "") / ".otel-train"
    for at in range(3):
        fake = FakeRank(records, id=f"{at}{MARKUP}", name=MARKUP, at=time.time() - LONG_AGO - 20 + at)
        fake.run.script = Script({MARKUP: f"{at}{MARKUP}"})
        fake.in_job(user=MARKUP).train(9, loss=at + 1).log({f"val loss {MARKUP}": 1})
    resize(browser, 380)
    browser.get(serve())
    for box in find("[name=id]")[:2]:
        box.click()
    fake.train(1, loss=math.nan)
    eventually(lambda: "Diverged" in text_of(browser, "#runs"))
    for following in "button[form=ticked]", ".compared a", "nav a":
        assert MARKUP in text_of(browser, "main")
        assert (find("img"), browser.execute_script("return window.ran")) == ([], None)
        eventually(lambda: browser.execute_script("return document.documentElement.scrollWidth") <= 380)
        page = browser.current_url
        browser.execute_script("document.querySelector(arguments[0]).click()", following)
        eventually(
            lambda page=page: (
                browser.current_url != page and browser.execute_script("return document.readyState") == "complete"
            )
        )
        assert following != "button[form=ticked]" or text_of(browser, "h1").startswith("2 runs")


def test_a_late_zoom_shows_the_kept_points_and_says_that_they_are_thinned(browser, find, serve, rank):
    fake = rank()
    for step in range(10_000):
        fake.step(0.001, loss=1 + step * 7919 % 100 / 100)
    fake.end()
    rows = map(json.loads, command("export", "--metric", "loss", "--jsonl")[0].splitlines())
    kept = [row["step"] for row in rows if 9000 <= row["step"] <= 9050]
    browser.get(f"{serve()}run?id=a#x=steps~9000~9050")
    eventually(lambda: f"it has {len(kept)} points in view" in text_of(browser, ".thinning"))
    mode, steps = plot(browser, "Loss", "[p.data[0].mode, p.data[0].x]")
    assert (mode, [each for each in steps if 9000 <= each <= 9050]) == ("markers", kept)
    pointer(browser, find("[aria-label=Loss] .point")[steps.index(kept[1])]).perform()
    eventually(
        lambda: (
            f"at step {kept[1]:,}"
            in browser.execute_script("return document.querySelector('.hovertext')?.textContent ?? ''")
        )
    )


def test_a_watched_page_is_kept_up_to_date(start_script, rank, tmp_path):
    fake, page = rank(at=time.time() - LONG_AGO - 10, total_steps=99).train(10), tmp_path / "page.html"
    watcher = "from otel_train._internal.cli.main import main; main(['report', '--watch', '--html', 'page.html'])"
    watching = start_script(watcher, instrumented=False)
    eventually(lambda: page.exists() and "<b>10 of 99</b>" in page.read_text())
    fake.train(5)
    eventually(lambda: "<b>15 of 99</b>" in page.read_text())
    assert "It reloads itself" in page.read_text()
    fake.end(), watching.outcome(0)
    assert "It reloads itself" not in page.read_text()
