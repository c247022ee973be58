"""The HTML report, in Chromium."""

import math
from pathlib import Path

import pytest
from support.fake_record import command
from support.frameworks import needs

NAME = "</title><script>window.ran=1</script><img src=x onerror='window.ran=1'>"


@pytest.fixture(scope="module")
def browser(program):
    needs("selenium")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    quiet = "disable-background-networking", "disable-component-update", "disable-sync", "no-first-run", "disable-quic"
    for flag in "headless", "no-sandbox", "disable-gpu", "host-resolver-rules=MAP * ~NOTFOUND", *quiet:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as started:
        yield started


@pytest.fixture
def opened(browser, tmp_path):
    def open_page(*run):
        command("report", *run, "--html", "page.html")
        browser.get((tmp_path / "page.html").as_uri())
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        return lambda selector: browser.find_elements("css selector", selector)

    return open_page


def test_the_page_has_every_plot_with_anomalies_and_checkpoints_marked(opened):
    find = opened(Path(__file__).with_name("version_1"))
    assert find(".finding h2")[0].text == "Diverged at step 33"
    titles = [each.get_attribute("aria-label") for each in find("svg")]
    assert titles == ["Loss", "Throughput", "MFU", "GPU utilisation", "GPU memory", "GPU power", "Ranks"]
    assert all(each.size["width"] > 300 for each in find("svg") + find("#phases .bar"))
    assert len(find("[aria-label=Ranks] image")) == 2  # the map and its scale
    assert [len(find(f"[aria-label=Loss] {mark}")) for mark in (".anomaly", ".checkpoint use")] == [2, 4]


def test_the_page_is_readable_in_light_and_dark_and_on_a_phone(opened, browser, rank):
    rank().train(20).checkpoint().train(5)
    rank(id="b", at=100, start_step=20).load().train(20).end()
    find = opened()
    assert "goodput of 33%" in find("#job h2")[0].text

    def brightness(selector, name):
        colour = find(selector)[0].value_of_css_property(name)
        return sum(float(part) for part in colour[colour.index("(") + 1 : -1].split(",")[:3]) / 3

    for scheme in "light", "dark":
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        card = brightness("figure", "background-color")
        assert (card > 200) if scheme == "light" else (card < 50)
        assert min(abs(card - brightness(*ink)) for ink in (("svg text", "fill"), ("h1", "color"))) > 120
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride", {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    )
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 380
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_markup_in_a_name_or_a_path_stays_text(opened, browser, rank):
    rank(id=NAME, name=NAME).train(9).save_file(NAME).train(1, loss=math.nan).end()
    find = opened()
    assert (find("h1")[0].text, browser.title) == (NAME, f"{NAME}: Diverged at step 10")
    assert (find("script, img"), browser.execute_script("return window.ran")) == ([], None)
    assert NAME in find("#anomalies")[0].text
