import pytest
from support.fake_run import FakeRun

from otel_train._internal.core.intervals import Checkpoint, Step
from otel_train._internal.core.stalls.peer_waits import PeerSample


def test_each_wait_is_in_the_phase_around_it_and_one_in_a_save_is_in_no_step():
    fake = FakeRun()
    fake.step()
    start = fake.now
    fake.emit.peer_wait(*fake.spend(16), "checkpoint")
    fake.emit.checkpoint(Checkpoint(start, fake.now))
    fake.emit.peer_wait(*fake.spend(1), None)
    fake.forward(0.5)
    fake.emit.peer_wait(*fake.spend(2), None)  # in the loss
    fake.backward(0.5)
    start = fake.now
    fake.emit.peer_wait(*fake.spend(4), None)
    fake.emit.update(start, fake.now, fake.optimizer, 1, [0.1])
    assert fake.finish().peer_wait == 23
    assert fake.records(Step)[1].peer_waits == {"checkpoint": 0, "other": 3, "optimizer": 4}


def test_a_long_wait_counts_while_it_lasts_and_only_once():
    fake = FakeRun()
    fake.step()
    start, _ = fake.spend(5)
    fake.run.peer_waits.look(fake.now, PeerSample(True, start))
    assert (fake.figures().peer_wait, fake.figures().current_peer_wait) == (5, 5)
    fake.emit.peer_wait(start, fake.spend(2)[1], None)
    fake.run.peer_waits.look(fake.now, PeerSample(False))
    assert (fake.figures().peer_wait, fake.figures().current_peer_wait) == (7, 0)


@pytest.mark.parametrize("ranks_wait", [False, True])
def test_the_total_is_absent_with_no_peers_or_where_some_waits_are_not_timed(ranks_wait):
    fake = FakeRun()
    if ranks_wait:
        fake.emit.peer_wait(*fake.spend(1), None)
        fake.emit.untimed_peer_wait()
    fake.step()
    assert (fake.finish().peer_wait, fake.records(Step)[0].peer_wait) == (None, None)
