"""Why a run is slow, and what a fix is worth, on a fake clock."""

import random

import pytest
from support.fake_gpu_job import GPU, long_batches
from support.fake_job import FakePeer
from support.fake_record import command, report_of
from support.reports import every_finding

from otel_train._internal.core import facts
from otel_train._internal.core.speed import step_samples
from otel_train._internal.core.speed.lines import Place
from otel_train._internal.schema import catalog

pytestmark = pytest.mark.any_release
LOG, READ = Place("train.py", 7, "log", "other"), Place("<b>.py", 3, "read", "other")


@pytest.fixture
def job(records):
    return lambda ranks, **options: [FakePeer(records, rank=n, ranks=ranks, **options) for n in range(ranks)]


def sample(fake, seconds, place=None):
    """Time passes on that line, and is sampled in its middle."""
    fake.run.speed.lines.waiting.append((fake.spend(seconds)[0] + seconds / 2, seconds, place))


def steps(fake, count, lines=lambda _: {}, seconds=1.0, **call):
    for _ in range(count):
        fake.run.speed.lines.waiting.append((fake.now + seconds / 2, seconds, None))
        fake.forward(seconds, **call)
        for place, spent in lines(fake.run.steps.done() + 1).items():
            sample(fake, spent, place)
        fake.backward(), fake.update(), fake.tick()
    return fake


def exported(fake, metric):
    return {tuple(own.values()): value for each, value, own in fake.gauges.points() if each is metric}


def shares(report):
    return {each["function"]: each["share"] for each in report["hot_lines"]}


def test_lines_are_given_by_their_share_of_the_steps_and_not_of_the_start_a_save_or_the_end(rank, tmp_path):
    sample(fake := rank(), 100, LOG)
    for _ in range(4):
        steps(fake, 10, lambda _: {LOG: 1, READ: 3})
        start = fake.now
        sample(fake, 5, LOG)
        fake.now = start
        fake.save(5)
    sample(fake, 100, LOG)
    fake.end()
    report = report_of()
    assert list(shares(report).items()) == [("read", pytest.approx(0.6)), ("log", pytest.approx(0.2))]
    assert report["hot_lines"][0] == {"file": "<b>.py", "line": 3, "function": "read", "phase": "other", "share": 0.6}
    assert report["verdict"]["headline"] == "No fault found, but one line of the script takes 60% of a step"
    assert "60%  other  <b>.py:3, in read" in command("report", "--html", "page.html")[0]
    assert "&lt;b&gt;.py:3, in read" in (tmp_path / "page.html").read_text()


def test_a_run_that_is_too_short_to_sample_has_no_lines(rank):
    steps(rank(), 10, lambda _: {LOG: 0.05}, seconds=0.05).end()
    assert report_of()["hot_lines"] == []


@pytest.mark.parametrize(
    ("idle", "on_host", "expected"),
    [(0.5, {READ: 0.9}, {"read": 0.5}), (0, {READ: 0.9}, {}), (0.5, {READ: 0.45, LOG: 0.45}, {})],
    ids=["it starves the device", "the device has work meanwhile", "either may be a wait for the device"],
)
def test_on_a_gpu_a_line_has_only_the_time_that_the_device_lost(rank, idle, on_host, expected):
    fake = rank()
    for _ in range(30):
        times = facts.DeviceTimes()
        times.value, times.ready, times.phases = 1.0, True, {"backward": 1 - idle, "other": idle}
        fake.forward(devices=GPU)
        for place, seconds in {**on_host, None: 0.1}.items():
            sample(fake, seconds, place)
        fake.backward(), fake.emit.device_times(times), fake.update(), fake.tick()
    fake.end()
    assert shares(report_of()) == pytest.approx(expected)


def test_compilation_is_taken_out_of_the_start_the_step_and_the_evaluation_that_it_is_in(rank):
    fake = rank()
    fake.emit.compilation(*fake.spend(20), None)
    fake.spend(3)
    for hook, finish in ("forward", fake.emit.forward), ("evaluation", fake.emit.forward):
        start = fake.now
        fake.emit.compilation(*fake.spend(2), hook)
        fake.emit.compilation(start, fake.spend(3)[1], hook)  # it holds the one before
        finish(start, fake.spend(1)[1], facts.Call(1, hook == "forward", hook == "forward"), None, False)
        fake.step(4)
    fake.end()
    expected = {"startup": 3, "compilation": 30, "forward": 3, "evaluation": 1, "backward": 4, "optimizer": 2}
    assert report_of()["phase_seconds"] == pytest.approx(expected)


def compiling(fake, count, in_step):
    for number in range(1, count + 1):
        if in_step(number):
            fake.emit.recompiled(f"size mismatch: expected {number - 1}, actual {number}")
            fake.emit.compilation(*fake.spend(3), None)
        fake.train(1, data=0.01, seconds=0.99)
    return fake.end()


def test_compilation_that_goes_on_is_found_with_its_count_and_its_reason(rank):
    fake = compiling(rank(), 60, lambda _: True)
    report = report_of()
    assert (report["verdict"]["kind"], report["verdict"]["gain"]) == ("compile_bound", pytest.approx(0.75))
    assert report["recompilation_reasons"] == [{"reason": "size mismatch: expected 59, actual 60", "count": 60}]
    assert list(fake.run.speed.announced) == [catalog.COMPILE_BOUND_EVENT]
    first_seen = fake.run.speed.announced[catalog.COMPILE_BOUND_EVENT].steps
    assert exported(fake, catalog.SPEED_FINDING_STEP) == {("compile_bound",): first_seen}
    assert (first_seen < 60, exported(fake, catalog.RECOMPILATIONS)) == (True, {(): 60})


@pytest.mark.parametrize("in_step", [lambda n: n < 25, lambda n: n in (40, 59)], ids=["at first", "twice"])
def test_compilation_that_ends_is_no_finding(rank, in_step):
    fake = compiling(rank(), 60, in_step)
    assert exported(fake, catalog.SPEED_FINDING_STEP) == exported(fake, catalog.RECOMPILATIONS) == {}
    assert (report_of()["verdict"]["kind"], report_of()["checks"]["compile_bound"]["status"]) == ("healthy", "passed")


def test_a_slowdown_has_its_step_its_phase_its_line_and_its_price(rank):
    fake = rank(start_step=1000, total_steps=1400, price_per_hour=36.0)
    steps(fake, 200, lambda step: {LOG: 1, READ: 2 * (step > 120) or 1e-9}).end("interrupted", "SIGTERM")
    found = every_finding(report_of())["slowed_down"]
    assert (found["step"], found["phase"], found["location"]) == (1121, "other", "<b>.py:3, in read")
    assert (found["gain"], found["ranks"]) == (pytest.approx(0.5), [])
    assert found["gain_seconds"] == pytest.approx(report_of()["remaining_seconds"] / 2)
    assert found["gain_cost"] == pytest.approx(found["gain_seconds"] / 100)
    assert fake.run.speed.announced[catalog.SLOWED_DOWN_EVENT].steps == 121
    assert exported(fake, catalog.SPEED_FINDING_STEP) == {("slowed_down",): 1121}


def test_steps_that_get_slower_bit_by_bit_are_found(rank):
    steps(rank(), 300, lambda step: {LOG: step / 150}).end()
    found = report_of()["verdict"]
    assert found["headline"].startswith("Slowed down bit by bit")
    assert (found["step"] < 100, found["gain"]) == (True, pytest.approx(2 / 3, abs=0.1))


NOISE = random.Random(0)
NO_SLOWDOWN = {
    "a passing one": lambda step: 1 + 2 * (100 < step < 160),
    "one long step": lambda step: 1 + 6 * (step == 290),
    "the last few steps": lambda step: 1 + 2 * (step > 292),
    "quick first steps": lambda step: 1 - 0.9 * (step < 14),
    "a speed-up": lambda step: 1 + (step < 150),
    "turns of slow and quick": lambda step: 1 + step // 50 % 2,
    "noise": lambda _: NOISE.uniform(0.3, 3),
}


@pytest.mark.parametrize("seconds", NO_SLOWDOWN.values(), ids=NO_SLOWDOWN)
def test_what_does_not_stay_slower_is_no_slowdown(rank, seconds):
    fake = rank()
    for step in range(1, 301):
        fake.train(1, seconds(step))
    fake.end()
    assert report_of()["checks"]["slowed_down"]["status"] == "passed"
    assert not fake.run.speed.standing


def test_steps_that_have_more_tokens_are_not_slower_for_that(rank):
    fake = rank().train(100, tokens=100).train(100, seconds=2, tokens=200).end()
    assert (report_of()["checks"]["slowed_down"]["status"], fake.run.speed.announced) == ("passed", {})


def test_a_rank_that_turns_slow_is_a_straggler_and_no_slowdown_of_the_job(job):
    for number, peer in enumerate(job(3)):
        peer.steps(200, **{"forward" if number == 1 else "wait": lambda step: 1.0 * (step > 100)}).end()
    assert {kind: each["gain"] for kind, each in every_finding(report_of()).items()} == {
        "straggler": pytest.approx(0.5)
    }


def test_the_largest_gain_comes_first(rank):
    fake = rank()
    for _ in range(6):
        fake.train(10, data=1).checkpoint(seconds=60)
    fake.end()
    found = every_finding(report_of())
    assert list(found) == ["checkpoint_bound", "input_bound"]
    assert [each["gain"] for each in found.values()] == pytest.approx([0.75, 0.5], abs=0.02)


def uneven(peers, batches, counts_tokens=True, on_gpus=False):
    chance = random.Random(0)
    for sizes in batches:
        for peer, size in zip(peers, sizes, strict=True):
            wait, tokens = max(sizes) - size, 100 * size if counts_tokens else 100
            peer.fetch(peer.data), peer.forward(0 if on_gpus else size, tokens, devices=GPU if on_gpus else None)
            start = peer.now
            peer.emit.peer_wait(*peer.spend(max(sizes) if on_gpus else wait), "backward", facts.WaitedIn("all_reduce"))
            peer.emit.backward(start, peer.now, 1.0, None, False)
            if on_gpus:
                times = facts.DeviceTimes()
                times.value, times.ready = max(sizes), True
                times.phases = {"backward": size, facts.PEER_WAIT: wait} if chance.random() < 0.3 else None
                peer.emit.device_times(times)
            peer.update(), peer.tick()
    for peer in peers:
        peer.end()
    return report_of()


@pytest.mark.parametrize("on_gpus", [False, True], ids=["CPUs", "GPUs"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_long_batch_that_moves_between_ranks_is_an_imbalance_of_tokens_that_blames_nobody(job, ranks, on_gpus):
    report = uneven(peers := job(ranks), long_batches(ranks, 150, 0), on_gpus=on_gpus)
    (found,) = every_finding(report).values()
    assert (found["kind"], found["ranks"], found["hosts"]) == ("imbalanced", [], [])
    assert found["gain"] == pytest.approx((2 - (1 + 1 / ranks)) / 2, abs=0.02)
    assert "follows the tokens" in found["evidence"][1]
    assert on_gpus or catalog.IMBALANCED_EVENT in peers[0].run.speed.announced


def test_uneven_work_on_equal_batches_is_not_put_down_to_the_tokens(job):
    assert "don't explain" in uneven(job(2), long_batches(2, 100, 0), counts_tokens=False)["verdict"]["evidence"][1]


def test_on_gpus_uneven_work_that_the_tokens_dont_explain_is_not_checked(job):
    report = uneven(job(2), long_batches(2, 100, 0), counts_tokens=False, on_gpus=True)
    assert report["checks"]["imbalanced"]["status"] == "not_checked"


@pytest.mark.parametrize(
    ("sizes", "kind"),
    [
        (lambda n: [1 + n % 3] * 2, "healthy"),
        (lambda _: [1, 2], "straggler"),
        (lambda n: [1, 1 + 5 * (n % 8 == 0)], None),
    ],
    ids=["all vary together", "one is always slow", "one logs now and then"],
)
def test_what_does_not_move_between_ranks_is_no_imbalance(job, sizes, kind):
    report = uneven(peers := job(2), [sizes(number) for number in range(200)])
    assert report["checks"]["imbalanced"]["status"] == "passed"
    assert kind in (None, report["verdict"]["kind"])
    assert not any(peer.run.speed.announced for peer in peers)


@pytest.mark.parametrize(("stages", "micro_batches"), [([1, 1, 1, 2], 16), ([3, 1], 4), ([1, 1, 1.1], 8)])
def test_unequal_stages_are_priced_by_the_pipelines_own_formula(job, stages, micro_batches):
    def step_seconds(work):
        return sum(work) / micro_batches + max(work) * (1 - 1 / micro_batches)

    for place, (peer, work) in enumerate(zip(job(len(stages)), stages, strict=True)):
        peer.emit.pipeline(
            facts.Stages(facts.Share(place, len(stages)), not place, place == len(stages) - 1, micro_batches)
        )
        for _ in range(40):
            peer.emit.peer_wait(*peer.spend(step_seconds(stages) - work), "other")
            peer.forward(work / 3), peer.backward(work * 2 / 3), peer.update(), peer.tick()
        peer.end()
    gain = 1 - step_seconds([sum(stages) / len(stages)] * len(stages)) / step_seconds(stages)
    found = report_of()["verdict"]
    assert (found["kind"], found["ranks"]) == ("imbalanced" if gain > 0.15 else "healthy", [])
    assert found["gain"] == (pytest.approx(gain, abs=0.005) if gain > 0.15 else None)


def test_the_steps_that_are_kept_grow_with_the_logarithm_and_stand_for_all():
    kept = [1]
    while kept[-1] < 2**20:
        kept.append(step_samples.next_kept(kept[-1]))
    assert len(kept) == pytest.approx(256 + 12 * 128, abs=8)
    assert sum(map(step_samples.stands_for, kept[:-1])) == pytest.approx(2**20, rel=0.001)
    assert sum(not each % 64 for each in kept[1000:]) < 2 * len(kept[1000:]) / 64


def test_with_no_saves_slow_saving_is_not_ruled_out(rank):
    rank().train(30).checkpoint().end()
    assert report_of()["checks"]["checkpoint_bound"]["status"] == "not_checked"
