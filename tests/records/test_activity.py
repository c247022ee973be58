"""A rank decides what it is doing, and its record, its metric and the report all say the same."""

import json

import pytest
from support.fake_job import FakePeer
from support.fake_record import report_of

from otel_train._internal.schema import catalog
from otel_train._internal.sinks.record import recorder

pytestmark = pytest.mark.any_release


def evaluates(peer):
    data = peer.new_pass(loader=2)
    peer.fetch(data), peer.forward(0.1, training=False), peer.end_pass(data)
    return peer


def loops_over_collectives(peer):
    peer.stands_still(10)
    for sequence in range(10):
        peer.waits(0.5, sequence=sequence, hook=None)


CASES = {  # what the rank does after ten steps, whose threshold is 10 s; its activity; whether that is exported
    "a slow step": (lambda peer: peer.stands_still(7, "forward"), "busy", False),
    "a hang": (lambda peer: peer.stands_still(30, "data"), "stalled", True),
    "a short wait": (lambda peer: peer.waits(7), "waiting", False),
    "a long wait": (lambda peer: peer.waits(30), "waiting", True),
    "a save": (lambda peer: peer.stands_still(30, "checkpoint"), "busy", True),
    "a save that hangs": (lambda peer: peer.stands_still(320, "checkpoint"), "stalled", True),
    "work after the loop": (lambda peer: peer.stands_still(30, left_loop=True, busy=True), "busy", True),
    "sleep after the loop": (lambda peer: peer.stands_still(30, left_loop=True), "idle", True),
    "sleep after a last evaluation": (lambda peer: evaluates(peer).stands_still(30, left_loop=True), "idle", True),
    "a stall, and then a long wait": (lambda peer: peer.stands_still(20).waits(30, hook=None), "waiting", True),
    "a stall with short waits in it": (lambda peer: loops_over_collectives(peer.stands_still(10)), "stalled", True),
}


def lines_of(peer):
    return [json.loads(line) for line in peer.path.read_text().splitlines()]


def standstills(lines):
    return [line for line in lines if isinstance(line, dict) and line.get("type") == "standstill"]


def reported():
    return [group["state"] for group in report_of()["rank_groups"]]


@pytest.mark.parametrize("case", CASES)
def test_the_record_the_metric_and_the_report_agree(records, case):
    stage, activity, is_exported = CASES[case]
    stage(peer := FakePeer(records, ranks=2).steps(10))
    exported = [own[catalog.CONDITION_NAME] for each, _, own in peer.gauges.points() if each is catalog.RUN_CONDITION]
    assert standstills(lines_of(peer))[-1]["activity"] == activity
    assert (exported, reported()) == ([activity] * is_exported, [activity])


@pytest.mark.parametrize("unknown", [None, "from a later release"])
@pytest.mark.parametrize("case", [case for case in CASES if "short waits" not in case])
def test_a_record_with_no_known_activity_gets_the_same_rule(records, case, unknown):
    stage, activity, _ = CASES[case]
    stage(peer := FakePeer(records, ranks=2).steps(10))
    for line in standstills(lines := lines_of(peer)):
        line.pop("activity", None)
        line |= {"activity": unknown} if unknown else {}
    peer.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert reported() == [activity]


def test_a_stall_that_ended_just_before_a_failure_is_not_its_cause(records):
    peer = FakePeer(records).steps(10).stands_still(30, "data").steps(1)
    peer.end("failed", "ValueError")
    assert report_of()["verdict"]["kind"] == "failed"


def test_a_standstill_that_took_the_last_of_the_budget_is_still_recorded_as_a_stall(records, monkeypatch):
    monkeypatch.setitem(recorder._BUDGETS, "standstill", (1, 0.0))
    peer = FakePeer(records).steps(10).stands_still(30, "data")
    assert [line.get("activity") for line in standstills(lines_of(peer))] == ["busy", "stalled"]
