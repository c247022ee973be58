"""One diagnosis over all ranks' records, on a fake clock."""

import json
import random
import re
import time

import pytest
from support.fake_job import FakePeer, write_big_job
from support.fake_record import LONG_AGO, command, report_of

from otel_train._internal.core import facts
from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.supervisor.hung_jobs import hang_to_end

pytestmark = pytest.mark.any_release


@pytest.fixture
def job(records):
    return lambda ranks, **options: [FakePeer(records, rank=n, ranks=ranks, **options) for n in range(ranks)]


def verdict(*keys):
    found = report_of()["verdict"]
    return tuple(found[key] for key in ("kind", "ranks", *keys))


def stop(ranks):
    for each in ranks:
        each.end("interrupted", "SIGTERM")


def test_a_run_that_is_followed_shows_its_later_saves(records):
    fake = FakePeer(records).steps(5).checkpoint("first.pt").steps(1)
    followed = RecordedRun(RunIndex(records).latest())
    fake.checkpoint("second.pt", finite=False).steps(10)
    for _ in range(2):  # the second time finds nothing new
        followed.catch_up()
        assert ([each.step_number for each in followed.checkpoints()], followed.lead.nonfinite_save.step_number) == (
            [5, 6],
            6,
        )


ELSEWHERE = "another machine", 7, 1.0


def written_by(process, fake, name):
    header, _, rest = fake.path.read_bytes().partition(b"\n")
    fake.path.unlink()
    own = json.dumps(json.loads(header) | {"process": process}).encode()
    fake.path.with_name(name).write_bytes(own + b"\n" + rest)


@pytest.mark.parametrize(("later_by", "steps"), [(0, 0), (1e-6, 9)], ids=["the same header", "another"])
def test_a_rank_that_freezes_before_it_deletes_the_record_of_its_slow_start_is_named(records, later_by, steps):
    written_by(ELSEWHERE, FakePeer(records, rank=1, ranks=2).stands_still(5), "rank-1.starting.jsonl")
    FakePeer(records, rank=0, ranks=2).stands_still(5).steps(9).waits(60).end("interrupted", "SIGTERM")
    followed = RecordedRun(RunIndex(records).latest())
    own = FakePeer(records, rank=1, ranks=2, at=later_by).stands_still(2).steps(steps)
    written_by(ELSEWHERE, own, "rank-1.jsonl")
    followed.catch_up()
    assert [rank.path.name for rank in followed.ranks] == ["rank-0.jsonl", "rank-1.jsonl"]
    assert (verdict("step"), len(RunIndex(records).runs)) == (("stalled", [1], 10), 1)


@pytest.mark.parametrize(("pid", "trained_at"), [(8, 200), (7, 0)], ids=["another process", "an earlier run"])
def test_a_slow_start_is_replaced_only_by_its_own_run(records, pid, trained_at):
    written_by(ELSEWHERE, FakePeer(records, at=100).stands_still(5), "rank-0.starting.jsonl")
    written_by((ELSEWHERE[0], pid, 1.0), FakePeer(records, at=trained_at).steps(9).end(), "rank-0.jsonl")
    assert len(RunIndex(records).runs) == 2


@pytest.mark.parametrize(("gone_for", "phase"), [(0, "startup"), (10, "startup"), (100, None)])
def test_a_rank_that_hung_in_its_set_up_keeps_its_line_though_a_signal_ends_it_before_its_peers(job, gone_for, phase):
    waiting, hung = job(2)
    written_by(ELSEWHERE, hung.stands_still(50, line=7), "rank-1.starting.jsonl")  # it has no handler yet
    stop([waiting.waits(50 + gone_for, hook=None)])
    assert verdict("phase", "location") == ("stalled", [1], phase, phase and "train.py:7, in main")


SAYS_IT_HAS_HUNG = """
    import json
    from otel_train._internal.host import presence, pulse
    pulse.answer(lambda: True)
    input(json.dumps(presence.this_process()) + "\\n")
"""


@pytest.mark.parametrize(("seconds", "culprits"), [(100, None), (400, [1])])
def test_a_job_is_ended_once_a_rank_has_been_frozen_in_its_set_up_for_minutes(start_script, records, seconds, culprits):
    process = json.loads(start_script(SAYS_IT_HAS_HUNG, instrumented=False).read_line())
    waiting, frozen = (FakePeer(records, rank=n, ranks=2, at=time.time() - LONG_AGO - seconds) for n in range(2))
    written_by(process, waiting.waits(seconds, hook=None), "rank-0.jsonl")
    written_by(process, frozen.stands_still(40, busy=True), "rank-1.jsonl")
    hang = hang_to_end(RecordedRun(RunIndex(records).latest()), 10)
    assert (hang and hang.ranks) == culprits


@pytest.mark.parametrize("phase", ["data", "forward", "backward", "optimizer", "other"])
def test_a_fifth_more_work_in_any_phase_makes_a_straggler(job, phase):
    for number, each in enumerate(job(10)):
        each.steps(40, **{phase if number == 9 else "wait": 0.2}).end()
    assert verdict("hosts", "phase", "step") == ("straggler", [9], ["node1"], phase, None)
    assert report_of()["communication_share"] == pytest.approx(0.9 * 0.2 / 1.2)
    assert report_of()["peer_wait_seconds"] == pytest.approx(0.9 * 0.2 * 40)
    assert "communication 15% of a step" in " ".join(command("report")[0].split())


def test_two_culprits_in_different_phases_are_both_named(job):
    first, second, third = job(3)
    first.steps(40, wait=0.5).end(), second.steps(40, data=0.5).end(), third.steps(40, optimizer=0.3, wait=0.2).end()
    assert verdict("phase") == ("straggler", [1, 2], None)


def test_a_rank_that_is_slow_for_a_twentieth_of_a_long_run_is_named_with_the_steps(job):
    def lost(number):
        return 0.25 * (1200 < number <= 1296)

    for number, each in enumerate(job(2, start_step=5000)):
        each.steps(2000, **{"backward" if number else "wait": lost}).end()
    assert verdict("step", "last_step") == ("straggler", [1], 6201, 6296)


def test_a_hiccup_or_uneven_batches_make_no_straggler(job):
    chance = random.Random(0)
    work = [[chance.uniform(0, 0.6) + 5 * (rank == 3 and step == 50) for step in range(201)] for rank in range(16)]
    for own, each in zip(work, job(16), strict=True):
        each.steps(200, forward=own.__getitem__, wait=lambda n, own=own: max(w[n] for w in work) - own[n]).end()
    assert (*verdict(), report_of()["checks"]["straggler"]["status"]) == ("imbalanced", [], "passed")


def test_a_pipelines_stage_is_compared_only_with_its_replicas(job):
    for id, slow in ("a", None), ("b", 4):
        for number, each in enumerate(job(6, id=id, at=1000 * bool(slow))):
            each.emit.pipeline(facts.Stages(facts.Share(number % 2, 2), True, True))
            work = 0.5 * (number % 2) + 0.8 * (number == slow)
            each.steps(40, forward=work, wait=0.8 - work).end()
        assert verdict() == (("straggler", [slow]) if slow else ("healthy", []))


def test_stages_that_the_script_joins_itself_are_not_compared(job):
    for number, each in enumerate(job(2)):
        each.emit.point_to_point()
        each.steps(40, **{"forward" if number else "wait": 1}).end()
    assert (*verdict(), report_of()["checks"]["straggler"]["status"]) == ("healthy", [], "not_checked")


def test_with_no_timed_waits_a_wait_in_the_forward_pass_is_not_blamed(rank):
    waiting, slow = rank(ranks=2), rank(rank=1, ranks=2)
    for _ in range(30):
        waiting.forward(1.5), waiting.backward(1), waiting.update(0.5), waiting.tick()
        slow.forward(0.5), slow.backward(1), slow.update(1.5), slow.tick()
    waiting.end(), slow.end()
    assert (*verdict(), report_of()["checks"]["straggler"]["status"]) == ("healthy", [], "not_checked")


def test_ranks_that_all_wait_in_one_collective_name_nobody(job):
    stop([each.steps(10).waits(30) for each in job(4)])
    assert verdict("phase") == ("stalled", [], None)
    assert "network" in report_of()["verdict"]["advice"]


def test_a_rank_with_no_record_on_another_machine_is_not_blamed(job):
    ranks = job(3)
    stop([each.steps(10).waits(30) for each in ranks[:2]])
    ranks[2].path.unlink()
    assert verdict() == ("stalled", [])


@pytest.mark.parametrize(("seconds", "expected"), [(60, ("preempted", [])), (320, ("stalled", [0]))])
def test_a_save_is_waited_for_until_its_allowance_is_over(job, seconds, expected):
    saving, *others = (each.steps(10) for each in job(3))
    stop([saving.stands_still(seconds, "checkpoint"), *(each.waits(seconds, "barrier", hook=None) for each in others)])
    assert verdict() == expected


@pytest.mark.parametrize(("busy", "expected"), [(True, ("preempted", [])), (False, ("stalled", [1]))])
def test_after_the_loop_a_rank_that_computes_is_waited_for_and_one_that_sleeps_is_not(job, busy, expected):
    waiting, late = (each.steps(10) for each in job(2))
    stop([waiting.waits(60, "barrier", hook=None, left_loop=True), late.stands_still(60, left_loop=True, busy=busy)])
    assert verdict() == expected


def test_an_even_split_over_the_next_collective_names_nobody(job):
    stop([each.steps(10).waits(30, ["barrier", "broadcast"][number % 2]) for number, each in enumerate(job(4))])
    assert verdict() == ("desynchronized", [])


def test_ranks_that_abort_after_a_long_wait_are_not_the_killed_ones(job):
    ranks = [each.steps(10) for each in job(3)]
    ranks[0].waits(600), ranks[1].stands_still(600, "data"), ranks[2].waits(600)
    ranks[0].path.with_suffix(".crash").write_text("Fatal Python error: Aborted\n")
    found = report_of()
    assert [(each["kind"], each["ranks"]) for each in (found["verdict"], *found["findings"])] == [
        ("stalled", [1]),
        ("killed", []),
    ]


def test_ranks_that_are_killed_once_a_peers_watchdog_has_ended_a_hang_are_not_blamed(job):
    ranks = [each.steps(10).stands_still(40, "forward", True, busy=True) for each in job(4)]
    for each in ranks:  # as on a GPU, where a rank spins and can't tell that it waits
        each.path.write_text(
            re.sub(r'"waiting":true,|"activity":"\w+",?', "", each.path.read_text()).replace(",}", "}")
        )
    ranks[0].path.with_suffix(".crash").write_text("Fatal Python error: Aborted\n")
    found = report_of()
    assert [each["ranks"] for each in (found["verdict"], *found["findings"]) if each["ranks"]] == []


def test_a_job_that_is_killed_whole_names_nobody(job):
    for number, each in enumerate(job(3)):
        each.steps(10 + number % 2)
    assert verdict() == ("killed", [])


def test_a_rank_that_fails_is_named_though_the_scheduler_kills_the_rest_at_once(job):
    ranks = [each.steps(10) for each in job(3)]
    ranks[1].spend(0.4), ranks[1].end("failed", "RuntimeError")
    assert verdict() == ("failed", [1])


def test_where_waits_are_not_seen_the_stacks_name_only_a_rank_that_cannot_be_waiting(rank):
    """As on a GPU with no Flight Recorder, where the host may block on any line."""
    for number in range(3):
        fake = rank(rank=number, ranks=3).train(10)
        fake.wait(30, "backward" if number else None)
        fake.tick().end("interrupted", "SIGTERM")
    assert verdict() == ("stalled", [])


def test_many_ranks_are_grouped_by_what_they_were_doing(records):
    write_big_job(records, 64, steps=90, slow=30, hung=41)
    found = report_of()
    assert [(each["kind"], each["ranks"]) for each in (found["verdict"], *found["findings"])] == [
        ("stalled", [41]),
        ("preempted", []),
        ("straggler", [30]),
    ]
    assert [group["text"] for group in found["rank_groups"]] == [
        "Rank 41: stalled in phase data, at train.py:1, in main",
        "Ranks 0-40, 42-63: waiting in all_reduce (number 7), in phase backward, at train.py:2, in main",
    ]


def test_a_missing_rank_or_a_damaged_end_is_no_all_clear(job):
    _, second = (each.steps(30).end() for each in job(2))
    checks = report_of()["checks"]
    assert (verdict(), checks["straggler"]["status"], checks["stopped_early"]["status"]) == (
        ("healthy", []),
        "passed",
        "not_checked",
    )
    assert "Not checked: an early stop (its planned steps are not known for certain)" in command("report")[0]
    second.path.write_text(second.path.read_text().replace('{"type":"end"', '{"type":"end'))
    assert verdict() == ("unknown", [])
    second.path.unlink()
    assert verdict() == ("unknown", [])
    assert {check["status"] for check in report_of()["checks"].values()} == {"not_checked"}
    assert "only 1 of its 2 ranks" in report_of()["checks"]["stalled"]["reason"]


def test_a_rank_that_polls_for_anothers_save_is_not_blamed(job):
    saving, polling = (each.steps(10) for each in job(2))
    start = saving.now
    saving.stands_still(30, "checkpoint"), polling.stands_still(30)
    assert report_of()["verdict"]["ranks"] == []
    saving.emit.checkpoint(Checkpoint(start, saving.now))
    saving.steps(10).end(), polling.steps(10).end()
    assert verdict() == ("healthy", [])


@pytest.mark.parametrize(("behind", "expected"), [(0, ("replicas_differ", [0])), (3, ("healthy", []))])
def test_weights_are_compared_only_after_the_same_collectives(job, behind, expected):
    for number, each in enumerate(job(3)):
        for updates in 4, 8, 12:
            is_odd = number == 0 and updates == 12
            each.steps(4).emit.replica(facts.Replica(updates, 0, updates - behind * is_odd, [updates + 0.1 * is_odd]))
        each.tick().end()
    assert verdict() == expected
