"""NCCL needs GPUs, so a stand-in gives the Flight Recorder's status, in the form that PyTorch's source has."""

import json

import pytest
import torch

from otel_train._internal.core.stalls.peer_waits import Collective
from otel_train._internal.host.collectives import FlightRecorder


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(12, 9)], (True, Collective(None, "nccl", 10))),
        ([(1, -1)], (True, Collective(None, "nccl", 1))),
        ([(9, 9)], (False, Collective(None, "nccl", 9))),
        ([(9, 9), (5, 4)], (True, Collective(None, None, 5))),
        ([], (False, None)),
    ],
)
def test_a_collective_that_is_enqueued_and_not_completed_is_a_wait(monkeypatch, groups, expected):
    def dump(includeCollectives, onlyActive):
        assert not includeCollectives, "the entries query CUDA events"
        names = "last_enqueued_collective", "last_completed_collective"
        status = {str(key): dict(zip(names, map(str, each), strict=True)) for key, each in enumerate(groups)}
        return json.dumps({"pg_status": status}).encode()

    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", dump, raising=False)
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace_json", lambda **_: b"{}", raising=False)
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    assert (FlightRecorder().latest(), FlightRecorder().can_see_waits()) == (expected, bool(groups))
