"""Keeps the cores busy: there are more workers than cores, since many tests only wait, and the longest start first."""

import json
import math
import os
from collections import Counter
from pathlib import Path

import pytest

DURATIONS = Path(__file__).parents[1] / "durations.json"
LONG_SECONDS, MAX_WORKERS = 10, 8

_taken = Counter()


def pytest_addoption(parser):
    parser.addoption(
        "--record-durations", action="store_true", help=f"write those of the long tests to {DURATIONS.name}"
    )


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    return min(MAX_WORKERS, 2 * os.cpu_count()) if config.option.numprocesses == "auto" else None


def pytest_collection_modifyitems(items):
    """The modules take turns, or all workers would wait at once. Short tests keep their order, to share fixtures."""
    known, turns, place = json.loads(DURATIONS.read_text()), Counter(), {}
    for name in sorted(known, key=known.get, reverse=True):
        turns[module := name.partition("::")[0]] += 1
        place[name] = turns[module], -known[name]
    items.sort(key=lambda item: place.get(item.nodeid, (math.inf, 0)))


def pytest_runtest_logreport(report):
    _taken[report.nodeid] += report.duration


def pytest_sessionfinish(session):
    if session.config.option.record_durations and not hasattr(session.config, "workerinput"):
        long = {name: round(seconds) for name, seconds in sorted(_taken.items()) if seconds >= LONG_SECONDS}
        DURATIONS.write_text(json.dumps(long, indent=0) + "\n")
