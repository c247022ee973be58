import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from support.fake_record import command, report_of

from otel_train._internal.records.compact import History
from otel_train._internal.records.ranks import Rank
from otel_train._internal.replay.requests import RankRequests
from otel_train._internal.schema.record_format import MAX_LINE_BYTES

try:
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
except ImportError:  # before 1.46
    from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs

VERSION_1 = Path(__file__).with_name("version_1")
SAMPLE = (VERSION_1 / "rank-0.jsonl").read_bytes()
HEADER_BYTES = SAMPLE.index(b"\n") + 1
ENCODERS = {"METRICS": encode_metrics, "TRACES": encode_spans, "LOGS": encode_logs}
REUSING_THE_FOLDER = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
NASTY = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", "\x1b]0;x\x07\x1b[2J", "[bold]x[/oops] :smile:", "a;@b\n-c"]


def test_a_version_1_record_opens_whole():
    """Two ranks of 40 steps of 8 samples, with a save every 10 steps, a stall in step 15 and a NaN from step 33."""
    found = report_of(VERSION_1)
    assert [found[key] for key in ("name", "state", "step", "samples", "missing")] == [
        "fixture",
        "completed",
        40,
        640,
        [],
    ]
    assert [found["verdict"][key] for key in ("kind", "step", "checkpoint_step")] == ["diverged", 33, 30]
    assert "step-30.bin can't be found from here" in found["verdict"]["evidence"][-1]
    assert [(each["name"], each["step"], each["rank"]) for each in found["anomalies"]] == [
        ("training.stall", 15, 0),
        ("training.nonfinite", 33, 1),
    ]
    assert found["findings"][0]["location"] == "train.py:11, in <module>"
    assert found["cost"] == pytest.approx(found["device_seconds"] * 2 / 3600)
    assert found["mfu"] == pytest.approx(found["steps_per_second"] * 1e9 / 1e12, rel=1e-5)
    assert (found["hyperparameters"], found["energy_joules"]) == ({"lr": 0.1}, 143)  # both ranks had the same GPU
    spans = sum(
        count for signal, _, count in RankRequests(Rank(VERSION_1 / "rank-0.jsonl")).requests() if signal == "TRACES"
    )
    assert spans == 1 + 40 + 4 * 3


def test_a_cut_line_a_damaged_line_and_missing_ranks_are_named_and_the_rest_is_reported(rank):
    paths = [rank(rank=number, ranks=8).train(20).end().path for number in (0, 1, 4, 5)]
    lines = paths[0].read_bytes().split(b"\n")
    paths[0].write_bytes(b"\n".join([*lines[:6], b"\0\xff" + lines[6], b"[" * 100_000, *lines[8:]]))
    paths[1].write_bytes(paths[1].read_bytes()[:-9])
    paths[3].write_bytes(b"")
    found = report_of()
    assert (found["step"], found["samples"], found["ranks"]) == (20, 3 * 80, 3)
    assert [each.split("/")[-1] for each in found["missing"]] == [
        "no record of ranks 2-3, 5-7: totals cover 3 of 8 ranks",
        "rank-5.jsonl is not a run record: it is empty",
        "rank-0.jsonl: 2 damaged lines left out (7, 8)",
        "rank-1.jsonl: the last line is cut short",
    ]
    assert all(each in command("report")[0] for each in found["missing"])


def test_a_stamp_of_more_than_64_bits_is_read(rank):
    path = rank().train(5).checkpoint(stamp=(2**100, 1, 1)).end().path
    assert [each.stamp for each in Rank(path).checkpoints] == [(2**100, 1, 1)]


def test_a_damaged_line_may_have_been_an_anomaly_so_the_run_is_not_called_healthy(rank):
    rank(rank=0, ranks=2).train(20).end()
    path = rank(rank=1, ranks=2).train(10).train(10, loss=float("nan")).end().path
    assert report_of()["verdict"]["kind"] == "diverged"
    path.write_bytes(path.read_bytes().replace(b'{"type":"event"', b'\0"type":"event"'))
    verdict = report_of()["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("unknown", None)
    assert "rank 1 is damaged" in verdict["evidence"][0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE.replace(b'"version":1', b'"version":2'), "has format version 2, and this otel-train reads up to"),
        (b'{"loss": 1}\n', "is not a run record"),
        (b"\x80PK" * MAX_LINE_BYTES, "line 1 is longer than the limit of 1,048,576 bytes"),
        (SAMPLE[:HEADER_BYTES] + b"\n" + b" " * (MAX_LINE_BYTES + 1) + SAMPLE, "line 3 is longer than the limit"),
        (SAMPLE.replace(b'"rank":0', b'"rank":-1'), "has a damaged header"),
    ],
    ids=["newer", "other JSON", "binary", "long line", "bad header"],
)
def test_what_cannot_be_read_is_refused_in_one_line_and_no_older_run_stands_in(rank, records, content, cause):
    os.utime(rank().train(5).end().path, (0, 0))
    (records / "new").mkdir()
    (path := records / "new" / "rank-0.jsonl").write_bytes(content)
    for arguments in ["report"], ["report", path], ["report", "new"], ["replay", path], ["compare", "a", path]:
        out, errors = command(*arguments, code=2)
        assert (out, errors.count("\n"), cause in errors) == ("", 1, True), errors
    out, errors = command("list")
    assert ("toy" in out, cause in errors) == (True, True)


def test_a_pipe_an_empty_folder_and_an_unknown_name_are_refused(rank):
    assert "no run records in .otel-train" in command("report", code=2)[1]
    os.mkfifo("pipe")
    assert "not a plain file" in command("report", "pipe", code=2)[1]
    path = rank().train(5).end().path
    assert "nor a run's id or name" in command("report", "yot", code=2)[1]
    assert "can't be written" in command("report", "--html", "no/such/folder", code=2)[1]
    assert "is a run record" in command("report", "--html", path, code=2)[1]


def test_a_record_that_windows_has_saved_reads_the_same(tmp_path):
    for name, content in ("plain", SAMPLE), ("saved", b"\xef\xbb\xbf" + SAMPLE.replace(b"\n", b"\r\n\r\n").rstrip()):
        (tmp_path / name).write_bytes(content)
    assert report_of("saved") == report_of("plain")


@pytest.mark.parametrize("name", NASTY)
def test_names_stay_text(rank, monkeypatch, name):
    for at in 0, 100:
        rank(id=f"{name}{at}", name=name, at=at).train(9).checkpoint(name).train(2, loss=float("nan")).end()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "500")
    shown = name.replace("\x1b", "\\x1b").replace("\x07", "\\x07").replace("\n", "\\n")
    for arguments in ["report", name], ["list"], ["compare"]:
        out, _ = command(*arguments)
        assert shown in out
        assert not any(escape in out for escape in ("\x1b]", "\x1b[2J", "\x07"))
    for divider in ",;":
        cells = [
            cell for row in csv.reader(io.StringIO(command("compare", "--csv")[0]), delimiter=divider) for cell in row
        ]
        assert not [cell for cell in cells if cell.startswith(("=", "@", "+", "-")) or "\x1b" in cell]
    assert report_of()["name"] == name


@REUSING_THE_FOLDER
@given(st.integers(HEADER_BYTES, len(SAMPLE)))
def test_a_record_cut_anywhere_gives_what_its_whole_lines_say(tmp_path, length):
    (tmp_path / "cut").write_bytes(SAMPLE[:length])
    whole = [json.loads(line) for line in SAMPLE[: length + 1].split(b"\n")[:-1]]
    found = report_of("cut")
    assert found["step"] == max((line[1] for line in whole if isinstance(line, list)), default=0)
    assert any("cut short" in each for each in found["missing"]) == (b"\n" not in SAMPLE[length - 1 : length + 1])


def leaves(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path, *(each for key, part in inner for each in leaves(part, (*path, key)))]


ODD_VALUES = st.sampled_from([0, 1e-320, -1, 1e9, 1e39, 1e308, -1e308, 2**62, 2**64, None, True, "", "\x1b", [], {}])


@st.composite
def with_odd_values(draw):
    lines = [json.loads(line) for line in SAMPLE.splitlines()]
    for _ in range(draw(st.integers(1, 12))):
        holder = lines[draw(st.integers(-4, 0) | st.integers(0, len(lines) - 1))]
        *way, last = draw(st.sampled_from(leaves(holder)[1:]))
        for key in way:
            holder = holder[key]
        holder[last] = draw(ODD_VALUES)
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


@st.composite
def with_other_bytes(draw):
    start, end = sorted(draw(st.tuples(*[st.integers(0, len(SAMPLE))] * 2)))
    return SAMPLE[:start] + draw(st.binary(max_size=20)) + SAMPLE[draw(st.sampled_from([start, end, start // 2])) :]


@pytest.mark.parametrize(
    ("arguments", "examples"), [(["report"], 150), (["report", "--html", "page"], 8), (["list"], 40)]
)
def test_no_damage_makes_the_command_crash(records, arguments, examples):
    shutil.copytree(VERSION_1, records / "run")

    @settings(max_examples=examples)
    @given(with_odd_values() | with_other_bytes())
    def check(content):
        (records / "run" / "rank-0.jsonl").write_bytes(content)
        out, errors = command(*arguments, code=(0, 2))
        assert out or errors
        assert "\x1b" not in out + errors
        if out and arguments == ["report"] and report_of()["ranks"] == 2:
            requests = RankRequests(Rank(records / "run" / "rank-0.jsonl")).requests()
            assert [ENCODERS[signal](batch).SerializeToString() for signal, batch, _ in requests]

    check()


@given(st.lists(st.tuples(st.integers(0, 700), st.booleans()), max_size=8))
def test_a_history_is_bounded_and_even_and_has_both_ends(batches):
    history, count = History(1), 0
    for size, is_packed in batches:
        history.extend([[number] for number in range(count, count + size)])
        if is_packed:
            history.pack()
        count += size
    (kept,) = history.columns().tolist()
    stride = int(kept[1]) if kept[1:] else 1
    assert kept == sorted({*range(0, count, stride), *range(count)[-1:]})
    assert min(count, 256) <= len(kept) <= 513
