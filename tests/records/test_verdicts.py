import math
import signal
from pathlib import Path

import pytest
from support.fake_record import command, report_of
from support.launchers import LOOPBACK, NO_EXPORT, forking_torchrun
from support.monitoring import eventually

RANKS = """
    import time, torch
    from torch import distributed, nn
    distributed.init_process_group("gloo")
    class Rows(torch.utils.data.Dataset):
        def __len__(self): return 30
        def __getitem__(self, index):
            time.sleep(0.08 * distributed.get_rank())
            return torch.ones(2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(Rows()):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.destroy_process_group()
"""


def verdict(*keys):
    found = report_of()["verdict"]
    return tuple(found[key] for key in ("kind", *keys))


def test_a_trial_run_stops_short_of_its_plan_and_its_figures_are_the_jobs(rank):
    settings = {"total_steps": 100, "flops_per_step": 1e9, "peak_flops": 1e10, "price_per_hour": 36, "currency": "EUR"}
    for number in range(2):
        fake = rank(rank=number, ranks=2, **settings)
        fake.spend(10)
        fake.train(1, seconds=5, tokens=16).train(39, seconds=0.9, data=0.1, tokens=16, loss=1 + number)
        fake.checkpoint(seconds=6).end()
    found = report_of()
    assert (found["verdict"]["kind"], found["findings"], found["job"]) == ("stopped_early", [], None)
    expected = {
        "step": 40,
        "planned_steps": 100,
        "samples": 320,
        "tokens": 1280,
        "flops": 8e10,
        "loss": 1.5,
        "mfu": 0.1,
        "steps_per_second": 1,
        "samples_per_second": 8,
        "tokens_per_second": 32,
        "flops_per_second": 2e9,
        "elapsed_seconds": 60,
        "device_seconds": 120,
        "cost": 1.2,
        "energy_joules": None,
        "remaining_seconds": 66,
        "projected_seconds": 126,
        "projected_cost": 2.52,  # with the save at step 80
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert found["step_seconds"] == pytest.approx(dict.fromkeys(["p50", "p90", "p99", "max"], 1))
    phases = {"startup": 10, "data": 3.9, "forward": 10.025, "backward": 20.05, "optimizer": 10.025, "checkpoint": 6}
    assert found["phase_seconds"] == pytest.approx(phases)
    text, _ = command("report")
    assert text.startswith("Stopped early, after step 40 of 100\n")
    assert all(words in text for words in ("40 of 100", "10%", "1.20 EUR", "2 min 6 s", "2.52 EUR in all"))


def test_waiting_for_data_is_input_bound_but_a_slow_first_batch_is_not(rank):
    rank().train(1, data=100).train(30).end()
    assert verdict() == ("healthy",)
    rank(id="b", at=1000).train(30, seconds=0.4, data=0.6).end()
    assert verdict("headline") == ("input_bound", "Input-bound: 60% of a step is a wait for data")


def test_slow_input_is_not_ruled_out_where_no_wait_for_a_batch_was_timed(rank):
    rank().train(30, other=5).end()
    assert report_of()["checks"]["input_bound"]["status"] == "not_checked"
    rank(id="b", at=1000).train(30, data=0.01).end()
    assert report_of()["checks"]["input_bound"]["status"] == "passed"


@pytest.mark.parametrize(
    ("phase", "slow"), [("data", {"data": 0.5}), ("forward", {"seconds": 3}), ("other", {"other": 0.5})]
)
def test_the_straggler_is_named_and_not_those_who_wait_for_it(rank, phase, slow):
    for number in range(16):
        lost = 2 if phase == "forward" else 0.5
        rank(rank=number, ranks=16).train(20, **(slow if number == 11 else {"waiting": lost})).end()
    assert verdict("rank", "host", "phase") == ("straggler", 11, "node1", phase)


def test_a_rank_that_waits_for_anothers_checkpoints_is_no_straggler(rank):
    saving, waiting = rank(ranks=2), rank(rank=1, ranks=2)
    for _ in range(6):
        saving.train(5).checkpoint(seconds=5)
        waiting.train(4).forward(5), waiting.train(1)
    saving.end(), waiting.end()
    assert (*verdict("rank"), report_of()["findings"]) == ("checkpoint_bound", 0, [])


def test_one_long_save_is_not_checkpoint_bound(rank):
    rank().train(20).checkpoint(seconds=100).end()
    assert verdict() == ("healthy",)


def test_divergence_names_the_last_checkpoint_that_is_still_good(rank):
    first = rank(ranks=2).train(10).save_file("10.pt").train(10).save_file("last.pt").train(10)
    first.save_file("last.pt").end()
    rank(rank=1, ranks=2).train(24).train(6, loss=math.nan).end()
    assert verdict("step", "ranks", "checkpoint", "checkpoint_step") == (
        "diverged",
        25,
        [1],
        str(Path("10.pt").absolute()),
        10,
    )
    assert report_of()["loss"] is None


def test_a_loss_that_jumps_and_stays_up_has_diverged_and_one_that_comes_back_has_not(rank):
    rank().train(120).train(1, loss=50).train(20).end()
    assert verdict("evidence")[1][0] == "The run carried on after 1 loss spike"
    rank(id="b", at=1000).train(120).train(20, loss=50).end()
    assert verdict("step") == ("diverged", 121)


def test_of_many_stalled_ranks_the_one_that_waits_for_nobody_is_named(rank):
    for number in range(3):
        fake = rank(rank=number, ranks=3).train(10)
        fake.wait(30, "data" if number == 2 else "backward")
        fake.tick().end("interrupted", "SIGTERM")
    assert verdict("rank", "phase", "step") == ("stalled", 2, "data", 11)
    assert [each["kind"] for each in report_of()["findings"]] == ["preempted"]


def test_a_stall_that_is_over_counts_only_if_it_took_much_of_the_run(rank):
    for id, at, steps, kind in ("a", 0, 1000, "healthy"), ("b", 5000, 10, "stalled"):
        fake = rank(id=id, at=at).train(10)
        fake.wait(20, "data")
        fake.train(steps).end()
        assert verdict() == (kind,)


def test_the_rank_that_died_is_the_cause_and_not_those_that_were_stopped_for_it(rank):
    rank(ranks=3).train(21).end("interrupted", "SIGTERM")
    rank(rank=1, ranks=3).train(21).end("failed", "DistBackendError")
    rank(rank=2, ranks=3).train(20)
    assert verdict("rank") == ("killed", 2)


def test_the_checks_say_in_words_what_was_not_found_and_what_was_not_looked_for(rank, tmp_path):
    rank().train(24).train(6, loss=math.nan).end()
    clear, unchecked, *_ = command("report", "--html", "page.html")[0].partition("\nchecks\n")[2].splitlines()
    assert clear.startswith("No sign of: a fatal out-of-memory error, a hang or long stalls, an error in the script")
    assert "divergence" not in clear
    assert unchecked == (
        "Not checked: mismatched collectives, replicas that differ, a slow rank, uneven work between ranks "
        "(it has one rank)"
    )
    assert f"<li>{unchecked}</li>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_lack_of_memory_is_the_verdict_only_if_the_run_did_not_get_over_it(rank):
    fake = rank().train(10)
    fake.emit.out_of_memory(fake.now, "CUDA out of memory", None)
    fake.train(10).end()
    assert verdict("evidence")[1][0] == "The run carried on after 1 failed allocation"


def test_a_real_slow_loader_under_ddp(run_script):
    run_script(RANKS, launcher=forking_torchrun(2), **LOOPBACK, **NO_EXPORT)
    assert verdict("rank", "phase") == ("straggler", 1, "data")
    assert (report_of()["samples"], report_of()["missing"]) == (60, [])


def test_a_real_hang_is_reported_at_its_line_while_it_lasts_and_after_a_kill(start_script, tmp_path):
    script = """
        import queue, otel_train
        for number in otel_train.step_iterator(range(9)):
            if number == 7:
                queue.Queue().get()
    """
    running = start_script(script, instrumented=False, OTEL_TRAIN_STALL_TIMEOUT="1")
    assert "stalled" in running.stderr.readline()
    expected = ("stalled", 8, f"{tmp_path / 'train.py'}:5, in <module>")
    eventually(lambda: verdict("step", "location") == expected)
    running.kill(), running.wait()
    assert verdict("step", "location") == expected


@pytest.mark.parametrize(
    ("last_line", "code", "kind"),
    [
        ("bytearray(2**60)", 1, "out_of_memory"),
        ("1 / 0", 1, "failed"),
        ("os.kill(os.getpid(), 15); time.sleep(60)", -signal.SIGTERM, "preempted"),
        ("os.kill(os.getpid(), 2); time.sleep(60)", -signal.SIGINT, "interrupted"),
    ],
)
def test_real_endings(run_script, last_line, code, kind):
    script = f"""
        import os, time, otel_train
        for number in otel_train.step_iterator(range(4)):
            pass
        with otel_train.checkpoint("saved"):
            open("saved", "w").close()
        with otel_train.step():
            {last_line}
    """
    run_script(script, instrumented=False, code=code)
    assert verdict() == (kind,)
    assert (
        f"The last checkpoint is {Path('saved').absolute()}, from step 4, with 0 steps after it" in command("report")[0]
    )
