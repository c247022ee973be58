"""Slow and faulty GPUs in the report, and ranks that only look slow, on a fake clock."""

import random

import pytest
from support.fake_gpu_job import GPU, long_batches, train_on_cpus, train_on_gpus
from support.fake_job import FakePeer
from support.fake_record import report_of

from otel_train._internal.core.facts import DeviceTimes, GpuFault
from otel_train._internal.diagnosis.speed.stragglers import straggler
from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.runs import RecordedRun

pytestmark = pytest.mark.any_release


@pytest.fixture
def job(records):
    return lambda ranks, **options: [FakePeer(records, rank=n, ranks=ranks, **options) for n in range(ranks)]


def ended(peers):
    for peer in peers:
        peer.end()
    return report_of()


def findings(report):
    return [(each["kind"], each["ranks"]) for each in (report["verdict"], *report["findings"])]


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP"])
@pytest.mark.parametrize(("ranks", "culprit"), [(2, 0), (5, 3)])
@pytest.mark.parametrize("extra", [0, 1], ids=["even", "uneven"])
def test_a_gpu_that_is_15_percent_slow_is_named(job, sharded, ranks, culprit, extra):
    batches = long_batches(ranks, 60, 0, extra)
    peers = train_on_gpus(job(ranks), batches, lambda rank, _: 1 + 0.15 * (rank == culprit), 1, sharded, sampled=0.5)
    report = ended(peers)
    assert (findings(report), report["verdict"]["phase"]) == ([("straggler", [culprit])], None)
    assert float(report["verdict"]["evidence"][0].split()[4].rstrip("%")) == pytest.approx(15, abs=2)


def test_gpus_that_differ_by_a_few_percent_are_healthy(job):
    report = ended(train_on_gpus(job(4), [[1] * 4] * 60, lambda rank, _: 1 + 0.02 * rank))
    assert findings(report) == [("healthy", [])]
    assert any(line.startswith("The slowest GPU takes") for line in report["verdict"]["evidence"])


def test_a_rank_whose_batches_are_always_longer_has_no_slow_gpu(job):
    assert findings(ended(train_on_gpus(job(3), [[1, 1.3, 1]] * 60, sharded=True))) == [("healthy", [])]


def test_gpus_that_all_slow_down_are_no_stragglers(job):
    peers = train_on_gpus(job(3), [[1] * 3] * 200, lambda _, step: 1 + 0.3 * (step > 130), sampled=0.5)
    assert findings(ended(peers)) == [("slowed_down", [])]


def test_a_gpu_that_is_slow_while_it_is_throttled_is_named_with_the_steps_and_the_cause(job):
    peers = job(3)
    for steps, slow in (150, 0), (80, 0.2), (100, 0):
        train_on_gpus(peers, [[1] * 3] * steps, lambda rank, _, slow=slow: 1 + slow * (rank == 2), sharded=True)
        peers[2].run.gpu_faults.extend([GpuFault("GPU-2", "throttled", "thermal", 80.0)] * bool(slow))
    report = ended(peers)
    found = report["verdict"]
    assert findings(report) == [("straggler", [2]), ("gpu_fault", [2])]
    assert (found["step"], found["last_step"]) == (pytest.approx(151, abs=20), pytest.approx(230, abs=20))
    assert "GPU-2 was throttled (thermal)" in found["evidence"][-2]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("slow", "culprits"), [(0.2, [1]), (0, [])])
def test_a_long_slow_spell_shows_through_noise_and_the_noise_alone_names_nobody(job, seed, slow, culprits):
    chance = random.Random(seed)

    def slowness(rank, step):
        return chance.uniform(0.85, 1.15) * (1 + slow * (rank == 1 and 80 < step <= 220))

    assert ended(train_on_gpus(job(3), [[1] * 3] * 300, slowness, sharded=True))["verdict"]["ranks"] == culprits


@pytest.mark.parametrize(("lasted", "expected"), [(10, ("healthy", [])), (20, ("gpu_fault", [0]))])
def test_throttling_is_a_finding_from_a_twentieth_of_the_run(job, lasted, expected):
    (peer,) = job(1)
    for seconds in range(10, lasted + 1, 10):  # one spell, told twice
        peer.steps(10).run.gpu_faults.append(GpuFault("GPU-0", "throttled", "thermal", seconds))
    assert findings(ended([peer.steps(300)])) == [expected]


@pytest.mark.parametrize(("steps_since", "is_evidence"), [(0, True), (700, False)])
def test_a_fault_is_evidence_for_a_hang_only_if_it_came_shortly_before(job, steps_since, is_evidence):
    waiting, stuck = (peer.steps(10) for peer in job(2))
    stuck.run.gpu_faults.append(GpuFault("GPU-1", "xid", "119"))
    for peer in waiting.steps(steps_since).waits(30), stuck.steps(steps_since).stands_still(30, "forward"):
        peer.end("interrupted", "SIGTERM")
    report = report_of()
    assert findings(report) == [("stalled", [1]), ("preempted", []), ("gpu_fault", [1])]
    assert any("Rank 1's GPU-1 had Xid 119" in line for line in report["verdict"]["evidence"]) == is_evidence


def test_with_no_gpu_the_check_is_not_passed(job):
    assert ended([job(1)[0].steps(10)])["checks"]["gpu_fault"] == {"status": "not_checked", "reason": "no GPU was read"}


@pytest.mark.parametrize(("ranks", "seed"), [(2, 1), (2, 4), (2, 19), (3, 0), (8, 0)])
@pytest.mark.parametrize("on_gpus", [False, True], ids=["CPUs", "GPUs"])
def test_a_long_batch_that_goes_to_a_random_rank_names_none_at_any_moment(job, records, ranks, seed, on_gpus):
    peers, batches = job(ranks), long_batches(ranks, 80, seed)
    followed = RecordedRun(RunIndex(records).latest())
    for at in range(0, 80, 2):
        two = batches[at : at + 2]
        train_on_gpus(peers, two, sampled=0.1, seed=at) if on_gpus else train_on_cpus(peers, two)
        followed.catch_up()
        assert (at, straggler(followed)) == (at, None)


def test_one_long_wait_that_a_host_has_run_ahead_of_makes_no_straggler(job):
    peers = train_on_gpus(job(4), [[1] * 4] * 30, sharded=True)
    train_on_gpus(peers[:3], [[1] * 3], sharded=True, seconds=30)
    last, times = peers[3], DeviceTimes()
    times.value, times.ready = 30.0, True
    last.fetch(last.data), last.forward(devices=GPU), last.backward(1.0)
    last.emit.device_times(times), last.update()
    for peer in peers:
        peer.stands_still(2)
    assert "straggler" not in dict(findings(report_of()))
