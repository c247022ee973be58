"""Times `otel-train serve` on 1,000 runs, and on a live job of 64 ranks. Exits with 1 past a limit."""

import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import requests
from listing import RUNS, write_sweep
from support.fake_record import LONG_AGO, FakeRank

LIST_SECONDS, CORE_SHARE, STEP_SECONDS = 2.0, 0.1, 10.0
RANKS, EARLIER_STEPS, WATCHED_SECONDS = 64, 3600, 60
POLL_SECONDS, RECORD_SECONDS = 1.5, 4  # as the page asks, and as a rank writes


@contextmanager
def served(folder):
    command = [sys.executable, "-m", "otel_train", "serve", "--dir", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield psutil.Process(server.pid), server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def list_seconds(folder):
    began = time.perf_counter()
    with served(folder) as (server, address):
        started = time.perf_counter()
        page = requests.get(address).text
        seconds, rows, unread = time.perf_counter() - started, page.count('href="run?id='), page.count("reading...")
        print(f"  the server starts in {started - began:.1f} s, and takes {server.memory_info().rss / 1e6:.0f} MB")
        print(f"  its first list takes {seconds:.2f} s, with {rows:,} rows and {rows - unread:,} verdicts")
    return seconds if rows == RUNS else float("inf")


def train(ranks, steps):
    """A step takes a second. One rank is slow, and every rank logs twenty values."""
    for number, fake in enumerate(ranks):
        for _ in range(steps // RECORD_SECONDS):
            for _ in range(RECORD_SECONDS):
                fake.forward(0.45 if number == 41 else 0.25)
                fake.backward(0.4 if number == 41 else 0.6, 1 + (fake.now * 7919 % 1))
                fake.update(0.15)
            fake.log({f"value/{each}": fake.now * each % 3 for each in range(20)}).tick()


def watched(folder, ranks, pages):
    """Gives the server's share of a core, and the longest time from a step's line to a page that has it."""
    written, stop = {}, threading.Event()

    def go_on():
        while not stop.wait(RECORD_SECONDS):
            train(ranks, RECORD_SECONDS)
            written[ranks[0].figures().step_number] = time.monotonic()

    with served(folder) as (server, address):
        links = {"list": "", "run": re.search(r"run\?id=\w+", requests.get(f"{address}?q=live").text)[0]}
        for name in pages:
            requests.get(address + links[name])
        (writer := threading.Thread(target=go_on)).start()
        began, used, delay = time.monotonic(), sum(server.cpu_times()[:2]), 0.0
        while time.monotonic() < began + WATCHED_SECONDS:
            texts = [requests.get(address + links[name]).text for name in pages]
            shown = int(re.search(r"([\d,]+) of 100,000", texts[0])[1].replace(",", ""))
            delay = max([delay, *(time.monotonic() - written.pop(each) for each in list(written) if each <= shown)])
            time.sleep(POLL_SECONDS)
        share = (sum(server.cpu_times()[:2]) - used) / (time.monotonic() - began)
        stop.set(), writer.join()
    print(f"  watching the {' and the '.join(pages)}: {share:.1%} of a core; a line shows within {delay:.1f} s")
    return share < CORE_SHARE and delay + RECORD_SECONDS + 1 < STEP_SECONDS


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        job, sweep = Path(folder, "job", ".otel-train"), Path(folder, "sweep", ".otel-train")
        write_sweep(sweep)
        met = [list_seconds(sweep.parent) < LIST_SECONDS]
        ranks = [
            FakeRank(job, "live", "live", each, RANKS, time.time() - LONG_AGO, total_steps=100_000)
            for each in range(RANKS)
        ]
        train(ranks, EARLIER_STEPS)
        met += [watched(job.parent, ranks, pages) for pages in (["run"], ["run", "list"])]
        print(f"  and beside the {RUNS:,} runs:")
        met += [watched(folder, ranks, pages) for pages in (["run"], ["list"])]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
