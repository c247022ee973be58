import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_run import FakeRun

from otel_train._internal.core import facts
from otel_train._internal.core.health.anomalies import Stall
from otel_train._internal.core.intervals import Checkpoint, Evaluation

TRAINING, EVALUATING = facts.Call(1, True, True), facts.Call(1, False, False)


def warmed_up(seconds=0.1, **settings):
    fake = FakeRun(**settings)
    for _ in range(10):
        fake.step(seconds)
    return fake


def hang_in_backward(fake, seconds):
    fake.forward(0.025)
    fake.emit.backward(*fake.wait(seconds, "backward"), 1.0, None, False)
    fake.update(0.025)


def stalls(fake):
    return [(stall.step_number, stall.phase) for stall in fake.anomalies(Stall)]


def test_a_hang_is_reported_and_booked_while_it_lasts_and_never_as_compute():
    fake = warmed_up(peak_flops=1e9)
    before = fake.figures()
    fake.forward(0.025)
    start, end = fake.wait(10, "backward")
    during = fake.figures()
    assert stalls(fake) == [(11, "backward")]
    assert (during.phases["stalled"], during.health.idle_time, during.health.stall_threshold) == (10, 10, 8)
    assert (before.recent.steps, during.recent.steps) == (pytest.approx(10), None)
    fake.emit.backward(start, end, 1.0, None, False)
    fake.update(0.025)
    after = fake.finish()
    assert after.phases == pytest.approx({"forward": 0.275, "backward": 0.5, "optimizer": 0.275, "stalled": 10})
    assert after.overall.steps == pytest.approx(6 / 10.55)


def test_checkpoints_evaluations_and_the_first_step_have_their_own_allowance():
    fake = FakeRun(stall_timeout=1.0)
    hang_in_backward(fake, 3)
    fake.step(0.1)
    fake.emit.checkpoint(Checkpoint(*fake.wait(3, "checkpoint")))
    fake.step(0.1)
    fake.emit.scope_begin(scope := Evaluation(fake.now))
    fake.emit.scope_end(scope, fake.wait(3)[1])
    hang_in_backward(fake, 3)
    phases = fake.finish().phases
    assert stalls(fake) == [(4, "backward")]
    assert [phases[name] for name in ("checkpoint", "evaluation", "stalled")] == pytest.approx([3, 3, 3])


def test_past_its_allowance_a_checkpoint_is_stalled_too():
    fake = warmed_up()
    fake.emit.checkpoint(Checkpoint(*fake.wait(400, "checkpoint")))
    phases = fake.finish().phases
    assert stalls(fake) == [(10, "checkpoint")]
    assert (phases["stalled"], phases.get("checkpoint", 0)) == pytest.approx((400, 0))


def test_a_pass_that_is_sure_to_end_is_never_stalled_nor_is_the_scoring_after_it():
    fake = warmed_up(evaluation_timeout=60.0)
    data = facts.Pass(2, fake.now, length=20)
    for _ in range(20):
        fake.fetch(data)
        fake.emit.forward(*fake.wait(20, "evaluation"), EVALUATING, None, False)
        fake.wait(20)
    fake.end_pass(data)
    fake.wait(50)
    fake.emit.forward(*fake.wait(1, "forward"), TRAINING, None, False)
    assert stalls(fake) == []
    fake.wait(9)
    assert stalls(fake) == [(11, "other")]


def evaluate_for(fake, seconds, length=None, **seen):
    """In passes of ten batches, of a second each."""
    for _ in range(seconds // 10):
        data = facts.Pass(2, fake.now, length)
        for _ in range(10):
            fake.fetch(data)
            fake.emit.forward(*fake.wait(1, "evaluation", **seen), EVALUATING, None, False)
        fake.end_pass(data)


@pytest.mark.parametrize("length", [None, 10])
@pytest.mark.parametrize(("settings", "allowed"), [({"evaluation_timeout": 60.0}, 60), ({}, 900)])
def test_an_evaluation_that_goes_on_for_ever_is_one_stall_until_the_next_step(settings, allowed, length):
    fake = warmed_up(**settings)
    evaluate_for(fake, allowed - 10, length)
    assert stalls(fake) == []
    evaluate_for(fake, 100, length)
    health = fake.figures().health
    assert (stalls(fake), health.standstill.activity) == ([(10, "evaluation")], "stalled")
    assert health.idle_time > health.stall_threshold == allowed
    fake.step(0.1), fake.step(0.1)
    assert (len(stalls(fake)), fake.figures().health.stalled) == (1, False)
    figures = fake.finish()
    assert sum(figures.phases.values()) == pytest.approx(figures.elapsed)
    assert figures.phases["stalled"] == pytest.approx(90, abs=11)


def test_a_lone_script_may_evaluate_for_as_long_as_it_likes_after_its_loop():
    evaluate_for(fake := warmed_up(evaluation_timeout=60.0), 200, left_loop=True)
    assert (stalls(fake), fake.run.watchdog.left_loop) == ([], False)


@pytest.mark.parametrize(("settings", "allowed"), [({}, 300), ({"stall_timeout": 20.0}, 20)])
def test_a_thread_that_works_has_the_long_allowance_unless_the_user_has_set_one(settings, allowed):
    fake = warmed_up(**settings)
    fake.wait(allowed - 1, busy=True)
    assert stalls(fake) == []
    fake.wait(2, busy=True)
    assert stalls(fake) == [(11, "other")]


def test_after_its_work_an_idle_thread_has_the_whole_threshold_and_two_minutes_before_a_page():
    fake = warmed_up()
    fake.wait(200, busy=True), fake.wait(7)
    assert stalls(fake) == []
    fake.wait(112)
    assert (len(stalls(fake)), fake.figures().health.standstill.is_overdue) == (1, False)
    fake.wait(2)
    assert fake.figures().health.standstill.is_overdue


def test_work_that_held_the_gil_is_no_stall():
    fake = warmed_up()
    fake.wait(0.5)
    fake.run.watchdog.seen_working(*fake.spend(40))
    fake.step(0.1)
    assert stalls(fake) == []


@pytest.mark.parametrize(("step_seconds", "threshold"), [(0.01, 8), (30, 300)])
def test_the_threshold_is_learnt_from_the_steps(step_seconds, threshold):
    fake = warmed_up(step_seconds)
    fake.wait(threshold - 1)
    assert (stalls(fake), fake.figures().health.stall_threshold) == ([], pytest.approx(threshold))
    fake.wait(2)
    assert len(stalls(fake)) == 1


def test_a_pause_that_has_come_twice_is_no_longer_a_stall():
    fake = warmed_up()
    for seconds in (20, 20, 20, 20, 50):
        hang_in_backward(fake, seconds)
    assert [number for number, _ in stalls(fake)] == [11, 12, 15]


@pytest.mark.parametrize("excuse", ["compiling", "debugging", "left_loop"])
def test_what_the_stack_excuses_is_no_stall_even_just_after_it(excuse):
    fake = warmed_up()
    fake.wait(200, **{excuse: True})
    assert (fake.figures().health.stall_threshold is None) == (excuse != "compiling")
    fake.wait(2)
    fake.step(0.1)
    assert (stalls(fake), "stalled" in fake.finish().phases) == ([], False)


@pytest.mark.parametrize("busy", [True, False])
def test_a_compiler_that_uses_the_cpu_may_take_longer_than_one_that_does_nothing(busy):
    fake = warmed_up()
    fake.wait(900, "forward", compiling=True, busy=busy)
    assert len(stalls(fake)) == (not busy)


def test_a_hang_that_stops_our_own_thread_is_found_afterwards():
    fake = warmed_up()
    fake.wait(0.5)
    fake.forward(20)
    fake.backward(0.05)
    fake.update(0.025)
    phases = fake.finish().phases
    assert [(each.step_number, each.phase, each.stack) for each in fake.anomalies(Stall)] == [(11, "forward", None)]
    assert (phases["stalled"], phases["forward"]) == pytest.approx((20, 0.25))


@given(st.lists(st.tuples(st.sampled_from(["step", "between", "save", "evaluate"]), st.sampled_from([0.5, 3, 7]))))
def test_the_phases_never_fall_and_add_up_wherever_the_stalls_come(actions):
    fake = FakeRun(stall_timeout=2.0, first_step_timeout=5.0, checkpoint_timeout=5.0, evaluation_timeout=5.0)
    earlier = {}
    for action, seconds in actions:
        if action == "step":
            hang_in_backward(fake, seconds)
        elif action == "save":
            fake.emit.checkpoint(Checkpoint(*fake.wait(seconds, "checkpoint")))
        elif action == "evaluate":
            fake.emit.scope_begin(scope := Evaluation(fake.now))
            fake.emit.scope_end(scope, fake.wait(seconds)[1])
        else:
            fake.wait(seconds)
        phases = fake.figures().phases
        assert all(phases[name] >= seconds - 1e-9 for name, seconds in earlier.items())
        earlier = phases
    figures = fake.finish()
    assert sum(figures.phases.values()) == pytest.approx(figures.elapsed)
