import time

import pytest

import otel_train
from otel_train._internal.host.job.time_limit import TimeLimit

PALM = {"parameters": 540e9, "layers": 118, "heads": 48, "head_size": 256, "sequence_length": 2048}
MT_NLG = {"parameters": 530e9, "layers": 105, "heads": 128, "head_size": 160, "sequence_length": 2048}


@pytest.mark.parametrize(
    ("model", "tokens_a_second", "peak", "percent"),
    [(PALM, 238_300, 6144 * 275e12, 46.2), (MT_NLG, 65_430, 2240 * 312e12, 30.2)],
)
def test_the_formula_gives_the_published_mfu(model, tokens_a_second, peak, percent):
    flops = otel_train.TransformerFlops(**model)
    assert 100 * flops.model * tokens_a_second / peak == pytest.approx(percent, abs=0.1)
    assert flops.hardware == flops.model


def test_rematerialisation_is_hardware_utilisation_and_never_mfu(finish, capsys):
    flops = otel_train.TransformerFlops(
        parameters=1000, layers=2, heads=3, head_size=4, sequence_length=5, rematerialization=True
    )
    otel_train.init(flops_per_token=flops, peak_flops="1P")
    for _ in otel_train.step_iterator(range(4), tokens=10):
        pass
    seen, said = finish(), capsys.readouterr().err
    assert (seen.value("training.flops"), seen.info["training.source.flops"]) == (40 * 7440, "transformer_formula")
    assert seen.value("training.hfu") == pytest.approx(seen.value("training.mfu") * 4 / 3)
    assert "(by the transformer formula)" in said
    assert "hardware utilisation, with rematerialisation" in said


@pytest.mark.parametrize("wrong", [{"layers": 0}, {"heads": None}, {"head_size": 1.5}, {"rematerialization": 2}])
def test_a_wrong_argument_of_the_formula_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"TransformerFlops\\({next(iter(wrong))}="):
        otel_train.TransformerFlops(**{**PALM, **wrong})


def test_a_run_that_is_cut_short_says_what_the_whole_would_cost(finish, capsys):
    otel_train.init(total_steps=1000, price_per_hour="3600", currency="eur")
    for _ in otel_train.step_iterator(range(10)):
        time.sleep(0.01)
    seen = finish()
    elapsed, rate = seen.value("training.run.elapsed_time"), seen.value("training.step.throughput")
    assert (seen.value("training.cost"), seen.value("training.device_time")) == pytest.approx((elapsed, elapsed))
    assert seen.value("training.run.projected_cost") == pytest.approx(elapsed + 989.5 / rate, abs=0.51 / rate)
    assert (seen.info["training.currency"], seen.value("training.run.remaining_time")) == ("EUR", None)
    assert "device-hours) to step 1,000" in capsys.readouterr().err


@pytest.mark.parametrize(("total", "warnings"), [(10**7, 1), (100, 0)])
def test_there_is_one_warning_if_the_eta_passes_slurms_limit(finish, live, monkeypatch, capsys, total, warnings):
    from otel_train._internal.runtime import runs

    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    otel_train.init(total_steps=total)
    for _ in otel_train.step_iterator(range(30)):
        time.sleep(0.002)
        left = live().time_to_limit
        runs.tick()
    assert 3500 < left <= 3600
    assert capsys.readouterr().err.count("but the Slurm job ends in") == warnings


@pytest.mark.parametrize("end", ["", "Unknown", "-1", "1", str(2**40)])
def test_a_limit_that_is_unset_past_or_unlimited_is_absent(end, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", end)
    assert (TimeLimit().seconds_left(may_ask=True), TimeLimit().is_reached()) == (None, False)
