"""One incident is one page, for the rank that the report names: ranks on a fake clock, and the shipped rules."""

import json
import random

import pytest
from stack import DEPLOY
from support.fake_record import report_of
from support.rules import EVER_FIRED, FIRING, SHOWN, ExportingPeer, findings_agree, page, pages_for, scraped

from otel_train._internal.core import facts
from otel_train._internal.core.figures.windows import Delays

pytestmark = pytest.mark.any_release

NOW_FIRING = f"group by ({SHOWN}) ({FIRING})"
OWNERS = json.loads((DEPLOY / "grafana" / "dashboards" / "owners.json").read_text())


@pytest.fixture
def exports():
    return []


@pytest.fixture
def job(tmp_path, exports):
    def start(ranks=3, id="a", job=None, **more):
        peers = [ExportingPeer(tmp_path / "records", exports, id=id, rank=n, ranks=ranks, **more) for n in range(ranks)]
        return [peer.in_job(**job or {}) for peer in peers]

    return start


def fail(peer, phase="backward"):
    peer.end("failed", "RuntimeError", by_peer=True, phase=phase)


def stop(peers):
    for peer in peers:
        peer.end("interrupted", "SIGTERM")


def train(peers, steps=40):
    for peer in peers:
        peer.steps(steps)
    return peers


def slow_in(phase, by, culprits=(1,), steps=240):
    def stage(peers):
        for number, peer in enumerate(train(peers, 60)):
            peer.steps(steps, **{phase if number in culprits else "wait": by}).end()

    return stage


def hang(peers, seconds=45):
    first, culprit, last = train(peers)
    first.waits(seconds), last.waits(seconds), culprit.stands_still(seconds, "data")
    return peers


def hang_until_the_peers_time_out(peers):
    first, culprit, last = hang(peers)
    fail(first), fail(last), stop([culprit])


def freeze(peers):
    first, _, last = train(peers)
    stop([first.waits(200), last.waits(200)])


def all_wait(peers):
    stop([peer.waits(135) for peer in train(peers)])


def extra_barrier(peers):
    first, culprit, last = train(peers)
    stop([first.waits(45), last.waits(45), culprit.waits(45, "barrier", hook=None)])


def kill(peers):
    first, _, last = train(peers)
    stop([first.stands_still(6), last.stands_still(6)])


def segfault(peers):
    first, _, last = train(peers)
    fail(first.stands_still(6)), fail(last.stands_still(6))


def raises(peers):
    first, culprit, last = train(peers)
    culprit.end("failed", "ValueError", phase="forward"), fail(first), stop([last])


def all_raise(peers):
    for peer in peers:
        peer.spend(3), peer.end("failed", "KeyError")


def nan(peers):
    for number, peer in enumerate(peers):
        peer.train(30 + (number != 1)).train(30, loss=float("nan")).end()


def long_save(peers):
    saver, *others = train(peers)
    saver.stands_still(200, "checkpoint").checkpoint(seconds=0)
    for peer in others:
        peer.waits(200, "barrier", hook=None)
    for peer in train(peers, 5):
        peer.end()


def hiccup(peers):
    for number, peer in enumerate(train(peers, 100)):
        peer.steps(1, **{"data" if number == 1 else "wait": 7}).steps(200).end()


def noisy(peers):
    work = [[random.Random(f"{step} {number}").uniform(0, 2) for number in range(3)] for step in range(401)]
    for number, peer in enumerate(peers):
        peer.steps(400, forward=lambda at, n=number: work[at][n], wait=lambda at, n=number: max(work[at]) - work[at][n])
        peer.end()


def delayed(delays, culprits):
    def stage(peers):
        for number, peer in enumerate(peers):
            peer.run.phase_times.windows.set_delays(delays if number in culprits else Delays(0.0, 0.0))
            peer.steps(200).end()

    return stage


def replicas(weights, collectives, second_half=None):
    def stage(peers):
        for number, peer in enumerate(peers):
            for look in range(1, 9):
                sums = [weights(number, look), (second_half or weights)(number, look)] * 2
                peer.emit.replica(facts.Replica(20 * look, 0, collectives * look, sums))
                peer.steps(20)
            peer.end()

    return stage


def time_limit(peers):
    first, _, last = train(peers)
    first.end("interrupted", "SIGTERM", timed_out=True), fail(last)


INCIDENTS = {  # how it is staged; the verdict and its ranks
    **{f"slow in {phase}": (slow_in(phase, 0.2), "straggler", [1]) for phase in ("data", "forward", "backward")},
    **{f"slow in {phase}": (slow_in(phase, 1.0), "straggler", [1]) for phase in ("optimizer", "other")},
    "two are slow": (slow_in("backward", 0.5, (0, 2)), "straggler", [0, 2]),
    "slow by 5%": (slow_in("backward", 0.05), "healthy", []),
    "hang": (lambda peers: stop(hang(peers)), "stalled", [1]),
    "hang, and a timeout": (hang_until_the_peers_time_out, "stalled", [1]),
    "hang, and SIGKILL": (hang, "stalled", [1]),
    "frozen": (freeze, "stalled", [1]),
    "all wait": (all_wait, "stalled", []),
    "extra barrier": (extra_barrier, "desynchronized", [1]),
    "killed": (kill, "killed", [1]),
    "crashed": (segfault, "killed", [1]),
    "all killed": (train, "killed", []),
    "exception": (raises, "failed", [1]),
    "bad configuration": (all_raise, "failed", []),
    "NaN": (nan, "diverged", [1]),
    "garbage": (delayed(Delays(0.0, 0.4), [2]), "gc_bound", [2]),
    "starved": (delayed(Delays(0.6, 0.0), [0, 1, 2]), "cpu_starved", []),
    "own weights": (replicas(lambda rank, look: look + (rank == 1), 20), "replicas_differ", [1]),
    "never synchronised": (replicas(lambda rank, look: look + rank, 0), "replicas_differ", []),
    "all differ, each half around another rank": (
        replicas(lambda rank, look: look + (1, 2, 0)[rank], 20, lambda rank, look: look + (0, 2, 1)[rank]),
        "replicas_differ",
        [],
    ),
    "same weights": (replicas(lambda _, look: look, 20), "healthy", []),
    "time limit": (time_limit, "timed_out", []),
    "preempted": (lambda peers: stop(train(peers)), "preempted", []),
    "long save": (long_save, "healthy", []),
    "hiccup": (hiccup, "healthy", []),
    "uneven batches": (noisy, "imbalanced", []),
}


@pytest.mark.parametrize("directly", [False, pytest.param(True, marks=pytest.mark.long)], ids=["collected", "scraped"])
@pytest.mark.parametrize("incident", INCIDENTS)
def test_the_one_page_has_the_reports_kind_ranks_host_and_phase(job, exports, replay, tmp_path, incident, directly):
    stage, kind, ranks = INCIDENTS[incident]
    stage(job())
    report = report_of(tmp_path / "records")
    assert (report["verdict"]["kind"], report["verdict"]["ranks"]) == (kind, ranks)
    if incident == "bad configuration":
        report["verdict"]["phase"] = "startup"
    end = round(max(point.time for point in exports)) + 150
    is_idle = incident.startswith(("hang", "all wait"))  # so a warning comes first
    warnings = [{**each, "labels": each["labels"].replace("Stalled", "Idle")} for each in pages_for(report) * is_idle]
    pages = EVER_FIRED, f"{end}s", pages_for(report) + warnings
    replay(scraped(exports, 0, directly), pages, findings_agree(report, f"{end}s"))


def test_a_page_says_whose_run_it_is_what_to_do_and_where_to_look(job, exports, replay, tmp_path):
    raises(job(name="a b&c", job={"id": "7", "user": "ada", "key": "k"}))
    runbook = "http://localhost:3000/d/otel-train-runbook?viewPanel=5"
    owner = {"training_job_id": "7", "training_job_key": "k", "training_job_user": "ada", "training_owner": "ada"}
    culprit = {"training_rank": "1", "host_name": "node0", "training_phase_name": "forward", "error_type": "ValueError"}
    run = {"training_run_id": "a", "training_run_name": "a b&c", "training_fault": "failed", "severity": "critical"}
    annotations = {
        "summary": "Run a b&c (a) of ada, rank 1 on node0: failed with ValueError in phase forward. "
        "This alert ends when the job restarts, or after 12 hours even if nobody has fixed it",
        "description": "Read the traceback on the named rank's stderr, or run otel-train report on the record. "
        "Then resume from the checkpoint.",
        "location": "",
        "checkpoint": "",
        "record": str(tmp_path / "records" / "a"),
        "runbook_url": runbook,
        "dashboard_url": "http://localhost:3000/d/otel-train-ranks?var-name=a+b%26c&var-run=a&from=now-24h&to=now",
    }
    expected = [
        {"exp_labels": run | owner | culprit | {"training_alert": "TrainingFailed"}, "exp_annotations": annotations}
    ]
    replay(scraped(exports, 0), alerts=[{"alertname": "TrainingFailed", "eval_time": "80s", "exp_alerts": expected}])


def test_only_the_same_jobs_restart_ends_a_failures_alert(job, exports, replay):
    for task in "ab":
        raises(job(id=task, job={"key": task, "attempt": "first"}))
    for peer in train(job(id="b2", at=170, job={"key": "b", "attempt": "later"}), 60):
        peer.end()
    train(job(id="next in a's allocation", at=100, job={"key": "a", "attempt": "first"}), 500)
    both = [page("TrainingFailed", task, 1, "node0", "forward") for task in "ab"]
    replay(
        scraped(exports, 0), (NOW_FIRING, "80s", both), (NOW_FIRING, "190s", both[:1]), (NOW_FIRING, "10m", both[:1])
    )


def test_a_failure_that_torchrun_restarts_pages_nobody(job, exports, replay):
    raises(job(job={"key": "k", "attempt": "first", "restarts_left": 3}))
    train(job(id="b", at=110, job={"key": "k", "attempt": "later", "restarts_left": 2}), 300)
    replay(scraped(exports, 0), (EVER_FIRED, "400s", []))


@pytest.mark.parametrize("ids", ["abcd", "aaaa"])
def test_a_crash_loop_is_counted(job, exports, replay, ids):
    for number, (id, stage) in enumerate(zip(ids, [raises, kill, raises, segfault], strict=True)):
        stage(job(id=id, at=100 * number, job={"key": "k", "attempt": "later" if number else "first"}))
    looping = 'count(ALERTS{alertname="TrainingCrashLoop", training_run_name="toy"}) * sum(job:training_failures:count)'
    counts = [("230s", []), ("290s", [{"labels": "{}", "value": 3}]), ("390s", [{"labels": "{}", "value": 4}])]
    replay(scraped(exports, 0), *((looping, *each) for each in counts))


def test_a_gap_pages_nobody_and_a_long_one_ends_when_the_run_is_heard_again(job, exports, replay):
    train(job(), 500)
    heard = [point for point in exports if not 50 < point.time < 110 and not 200 < point.time < 300]
    lost = [page("TrainingLost")]
    replay(scraped(heard, 0), (EVER_FIRED, "200s", []), (NOW_FIRING, "290s", lost), (NOW_FIRING, "320s", []))


def test_an_owners_hours_cost_and_losses_add_up_and_a_host_is_listed_at_its_second_fault(job, exports, replay):
    for peer in job(2, "good", {"user": "ada"}, price_per_hour=3600):
        peer.spend(20), peer.steps(100).checkpoint(seconds=10).steps(20).end()
    for id in "ab":
        raises(job(3, id, {"user": "bob"}, at=7))

    def shown(title, column, **expected):
        (panel,) = [each for each in OWNERS["panels"] if each["title"] == title]
        query = panel["targets"][column]["expr"].replace("$by", "training_owner").replace("$__range", "1d")
        label, scale = ("host_name", 1) if "Hosts" in title else ("group", 3600 if "3600" in query else 1)
        samples = [{"labels": f'{{{label}="{name}"}}', "value": value} for name, value in expected.items()]
        return f"round(sum by ({label}) ({query}) * {scale} * 100) / 100", "40m", samples

    expected = [
        shown("Use", 0, ada=2 * 150, bob=6 * 40),
        shown("Use", 2, ada=0.8, bob=0),
        shown("Cost", 0, ada=2 * 150),
        shown("Device-hours lost", 0, ada=2 * 20.05, bob=0),
        shown("Device-hours lost", 1, ada=2 * 10, bob=0),
        shown("Device-hours lost", 3, ada=0, bob=6 * 40),
        shown("Hosts at fault more than once", 0, node0=2),
    ]
    replay(scraped(exports, 0), *expected)
