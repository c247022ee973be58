"""The map of the ranks shows what the verdict says."""

import numpy as np
import pytest
from support.fake_gpu_job import train_on_gpus
from support.fake_job import WORK, FakePeer

from otel_train._internal.diagnosis.speed.rank_map import rank_map
from otel_train._internal.diagnosis.speed.stragglers import straggler
from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.runs import RecordedRun

pytestmark = pytest.mark.any_release


def usual_values(records):
    found = rank_map(run := RecordedRun(RunIndex(records).latest()), straggler(run))
    return np.nanmedian(found.values, axis=1).tolist()


@pytest.mark.parametrize("phase", [*WORK, None])
def test_a_slow_rank_stands_out_in_its_phase_though_the_others_wait_as_long(records, phase):
    for number in range(3):
        extra = {} if phase is None else {phase if number == 1 else "wait": 0.4}
        FakePeer(records, rank=number, ranks=3).steps(60, **extra).end()
    usual = 1000 * WORK.get(phase, 1)
    assert usual_values(records) == pytest.approx([usual, usual + 400 * bool(phase), usual], rel=0.001)


def test_a_slow_gpu_stands_out_though_sharding_evens_out_every_phase(records):
    peers = [FakePeer(records, rank=number, ranks=3) for number in range(3)]
    for peer in train_on_gpus(peers, [[1] * 3] * 60, lambda rank, _: 1 + 0.2 * (rank == 2), sharded=True):
        peer.end()
    assert usual_values(records) == pytest.approx([100, 100, 120], abs=2)
