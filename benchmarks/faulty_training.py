"""The subject of faults.py. It marks its own steps, so that it starts quickly with no framework."""

import json
import multiprocessing
import os
import signal
import sys
import time

import otel_train


def fork(kind: str) -> None:
    if kind == "bare":
        if (child := os.fork()) == 0:
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        return
    killed = kind == "killed"
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5 if killed else 0], daemon=True)
    worker.start()
    if killed:
        worker.terminate()
    worker.join()
    assert worker.exitcode == (-signal.SIGTERM if killed else 0)


def main(steps: int, forks: dict[str, str], ending: str, handles_sigterm: bool) -> None:
    stopping, dropped = [], []
    # Python drops a Ctrl-C that lands in any module's fork handler, `logging`'s for one.
    sys.unraisablehook = lambda report: dropped.append(report.exc_value)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it is ignored in a background job
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if handles_sigterm:
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    number = 0
    while not stopping and (number < steps or ending.startswith("SIG")):
        number += 1
        with otel_train.step(samples=2):
            time.sleep(0.001)
        if number == 1:
            print(flush=True)
        if kind := forks.get(str(number)):
            fork(kind)
        if dropped:
            raise dropped[0]
    if ending == "exception":
        raise ValueError
    if ending == "exit":
        sys.exit(3)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
