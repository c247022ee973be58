"""Estimates and withdrawn figures, wherever they show."""

import pytest
from support.fake_record import command, report_of

SCRIPT = """
    import sys, otel_train
    formula = otel_train.TransformerFlops(parameters=1e6, layers=1, heads=1, head_size=4, sequence_length=8)
    otel_train.init(flops_per_token=formula, peak_flops=float(sys.argv[1]))
    for _ in otel_train.step_iterator(range(20), tokens=8):
        pass
"""


@pytest.fixture
def everywhere(run_script, receiver, records, tmp_path):
    def run(peak):
        summary = run_script(SCRIPT, peak, instrumented=False, **receiver.variables).stderr
        terminal = command("report", "--html", str(tmp_path / "page.html"))[0]
        texts = [" ".join(each.split()) for each in (summary, terminal, (tmp_path / "page.html").read_text())]
        return texts, report_of(records), receiver.telemetry

    return run


def test_an_estimate_is_marked_as_one(everywhere):
    texts, report, seen = everywhere("1e16")
    assert ["an estimate" in each for each in texts] == [True] * 3
    assert (report["sources"]["flops"], report["estimates"], report["withdrawn"]) == (
        "transformer_formula",
        ["flops"],
        {},
    )
    assert seen.info["training.estimates"] == "flops"


def test_an_impossible_mfu_is_withdrawn_with_the_reason(everywhere):
    texts, report, seen = everywhere("1e6")
    assert ["over 100%" in each for each in texts] == [True] * 3
    assert (report["mfu"], seen.value("training.mfu")) == (None, None)
    assert report["withdrawn"] == {"mfu": seen.info["training.withdrawn.mfu"]}
