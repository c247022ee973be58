import subprocess
import sys

import pytest
from support.fake_record import rank, records  # noqa: F401
from support.frameworks import needs


@pytest.fixture(scope="session")
def browser(program):
    needs("selenium")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    quiet = "disable-background-networking", "disable-component-update", "disable-sync", "no-first-run", "disable-quic"
    for flag in (
        "headless",
        "no-sandbox",
        "window-size=1200,900",
        "disable-gpu",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *quiet,
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as started:
        yield started


@pytest.fixture
def serve(tmp_path):
    """Starts the command in the test's folder, and gives the address that it prints."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "otel_train", "serve", "--port", "0", *arguments]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return started[-1].stdout.readline().split()[-1]

    yield start
    for server in started:
        server.terminate()
        assert "error" not in server.communicate()[1]
