"""A collector that fails in mid-run."""

import signal
import time

import pytest

SCRIPT = """
    import sys, otel_train
    for line in sys.stdin:
        with otel_train.step(samples=2):
            pass
        for _ in otel_train.step_iterator(range(int(line) - 1), samples=2):
            pass
        print(sys.getallocatedblocks(), flush=True)
"""
both_protocols = pytest.mark.parametrize("receiver", ["grpc", "http/protobuf"], indirect=True)


def train(running, steps):
    running.say(steps)
    return int(running.read_line())


@both_protocols
@pytest.mark.parametrize("outage", ["down", "hung", "slow", "unavailable"])
def test_steps_go_on_through_an_outage_and_the_counters_are_whole_after_it(start_script, receiver, outage):
    running = start_script(
        SCRIPT, OTEL_METRIC_EXPORT_INTERVAL="200", OTEL_TRAIN_EXIT_TIMEOUT="60", **receiver.variables
    )
    train(running, 10)
    receiver.wait_for(lambda seen: seen.value("training.steps") == 10)
    receiver.become(outage)
    for _ in range(5):
        train(running, 100)
        time.sleep(0.25)
    receiver.become("up")
    assert running.outcome().stderr.count("otel-train: ") <= 2
    seen = receiver.telemetry
    assert (seen.value("training.steps"), seen.value("training.samples"), seen.state) == (510, 1020, "completed")


@both_protocols
def test_the_ending_reaches_a_collector_that_comes_back_between_two_retries(start_script, receiver):
    variables = {"OTEL_TRACES_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    variables |= {"OTEL_METRIC_EXPORT_INTERVAL": "200", **receiver.variables}
    receiver.become("unavailable")
    running = start_script(SCRIPT, OTEL_TRAIN_EXIT_TIMEOUT="5s", **variables)
    train(running, 10)
    receiver.wait_for(lambda _: receiver.refused >= 4)  # the exporter now waits for 6.4 s or more
    receiver.become("up")
    running.outcome()
    assert (receiver.telemetry.value("training.steps"), receiver.telemetry.state) == (10, "completed")


def test_a_hung_collector_grows_no_queue_and_does_not_stop_sigterm(start_script, receiver):
    receiver.become("hung")
    variables = {"OTEL_TRAIN_STEP_SPANS": "all", "OTEL_EXPORTER_OTLP_TIMEOUT": "3600", **receiver.variables}
    running = start_script(SCRIPT, OTEL_TRAIN_EXIT_TIMEOUT="1s", **variables)
    blocks = []
    for _ in range(2):
        train(running, 30_000)
        blocks.append(min(time.sleep(0.5) or train(running, 1) for _ in range(6)))
    assert blocks[1] - blocks[0] < 30_000
    running.terminate()
    assert "60,012 steps" in running.outcome(-signal.SIGTERM).stderr
