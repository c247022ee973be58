"""The alerts for slow and faulty GPUs, and for ranks that only look slow, under promtool."""

import pytest
from support.fake_gpu_job import long_batches, train_on_cpus, train_on_gpus, train_with_a_slow_host
from support.fake_record import report_of
from support.rules import EVER_FIRED, ExportingPeer, pages_for, scraped

from otel_train._internal.core.figures.windows import Delays

pytestmark = pytest.mark.any_release


def one_is_slow(rank, _):
    return 1 + 0.15 * (rank == 1)


def short_of_cpu(peers):
    for peer in peers:
        peer.run.phase_times.windows.set_delays(Delays(0.26, 0.0))
    return peers


JOBS = {  # its ranks, how it trains, and the ranks to name
    "slow under DDP": (3, lambda peers: train_on_gpus(peers, [[1] * 3] * 120, one_is_slow), [1]),
    "slow under FSDP, with uneven batches": (
        2,
        lambda peers: train_on_gpus(peers, long_batches(2, 80, 0), one_is_slow, sharded=True),
        [1],
    ),
    "a few percent apart": (3, lambda peers: train_on_gpus(peers, [[1] * 3] * 120, lambda n, _: 1 + 0.03 * n), []),
    "always the longer batch": (2, lambda peers: train_on_gpus(peers, [[1, 1.3]] * 120, sharded=True), []),
    # Of the two ranks that wait in DDP's broadcast, one is just past the limit, and the other is not.
    "a slow host, waited for in forward": (
        3,
        lambda peers: train_with_a_slow_host(
            peers, 120, [{"forward": 0.3}, {"other": 0.3}, {"forward": 0.17, "peer_wait": 0.13}]
        ),
        [1],
    ),
    "one of two is slow in forward": (
        2,
        lambda peers: train_with_a_slow_host(peers, 100, [{"peer_wait": 0.3}, {"forward": 0.3}]),
        [1],
    ),
    "one of two is slow, and waited for in forward": (
        2,
        lambda peers: train_with_a_slow_host(peers, 100, [{"forward": 0.3}, {"other": 0.3}]),
        [1],
    ),
    "slow in backward, where every rank waits for a CPU": (
        3,
        lambda peers: train_with_a_slow_host(
            short_of_cpu(peers), 100, [{"peer_wait": 0.3}, {"backward": 0.3}, {"peer_wait": 0.3}]
        ),
        [1],
    ),
    "a slow update, waited for in a barrier": (
        2,
        lambda peers: train_with_a_slow_host(peers, 120, [{"other": 0.3}, {"optimizer": 0.3}]),
        [],
    ),
    "a slow host under FSDP": (
        2,
        lambda peers: train_with_a_slow_host(peers, 100, [{"forward": 0.2}, {"other": 0.2}], {"forward", "backward"}),
        [1],
    ),
    "the same times in a loop with its own collectives": (
        2,
        lambda peers: train_with_a_slow_host(peers, 100, [{"forward": 0.2}, {"other": 0.2}], {"other"}),
        [0],
    ),
    "a long batch for a random rank": (3, lambda peers: train_on_cpus(peers, long_batches(3, 40, 0), 4), []),
}


@pytest.mark.parametrize("case", JOBS)
def test_the_alert_names_the_ranks_that_the_report_does(replay, tmp_path, case):
    (ranks, train, culprits), exports = JOBS[case], []
    for peer in train([ExportingPeer(tmp_path / "records", exports, rank=n, ranks=ranks) for n in range(ranks)]):
        peer.end()
    report = report_of(tmp_path / "records")
    kind = "straggler" if culprits else "imbalanced" if "long batch" in case else "healthy"
    assert (report["verdict"]["kind"], report["verdict"]["ranks"]) == (kind, culprits)
    end = round(max(point.time for point in exports))
    replay(scraped(exports, 0), (EVER_FIRED, f"{end}s", pages_for(report)))


def xid(number):
    return f'training_gpu_xid_errors_total{{training_gpu_xid="{number}"'


MEMORY, LOST = 'hw_errors_total{error_type="uncorrected"', 'hw_status{hw_state="failed"'
# Each run's errors, from its second minute on; the minutes that it trains; and whether it then hangs, or else fails.
RUNS = {
    "harmless": ([xid(63), xid(92), xid(121)], 3, True),
    "carries-on": ([xid(74), MEMORY, LOST], 12, True),
    "hangs": ([xid(119)], 2, True),
    "fails": ([xid(79)], 2, False),
}
MINUTES = 15


def firing(run, minute, *alerts):
    expected = [{"labels": f'{{alertname="Training{name}"}}', "value": 1} for name in alerts]
    return (
        f'group by (alertname) (ALERTS{{alertstate="firing", severity!="none", training_run_id="{run}"}})',
        f"{minute}m",
        expected,
    )


def test_a_gpus_alert_stays_only_with_the_trouble_that_follows_it_and_a_later_hang_pages(replay, tmp_path):
    exports, errors = [], []
    for run, (names, minutes, hangs) in RUNS.items():
        peer = ExportingPeer(tmp_path / "records", exports, id=run).steps(60 * minutes)
        peer.stands_still(60 * (MINUTES - minutes), "data") if hangs else peer.end("failed", "RuntimeError")
        own = f'hw_id="GPU-{run}", training_run_id="{run}", training_run_name="toy", training_rank="0"'
        values = f"_x12 1x{12 * ((MINUTES if hangs else minutes) - 1)}"
        errors += [{"series": f"{name}, {own}}}", "values": values} for name in names]
    replay(
        scraped(exports, 0) + errors,
        firing("harmless", 2),
        firing("harmless", 6, "Stalled"),
        firing("carries-on", 10, "GpuXid", "GpuMemoryErrors", "GpuLost"),
        firing("carries-on", 12),
        firing("carries-on", 15, "Stalled"),
        firing("hangs", 15, "GpuXid"),  # which is the one page for what follows it
        firing("fails", 15, "GpuXid"),
    )
