"""The short cuts that large records take, on small ones."""

import concurrent.futures
import os

import pytest
from numpy.testing import assert_array_equal
from support.fake_record import command, report_of

from otel_train._internal.records import compact, lines, reading
from otel_train._internal.records.ranks import Rank
from otel_train._internal.schema.record_format import MAX_LINE_BYTES

STEPS = 400


@pytest.fixture
def ranks(rank):
    made = [rank(rank=number, ranks=3) for number in range(3)]
    for each in made:
        for step in range(1, STEPS + 1):
            each.log({"score": abs(step - 100)}).train(1, loss=1 / step)
            if step % 100 == 0:
                each.checkpoint(f"{step}.pt")
        each.end()
    return made


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_BYTES", 1000)


def cut_short(path, kind, place):
    """Gives the line's number."""
    text = path.read_bytes().split(b"\n")
    at = [at for at, line in enumerate(text) if line.startswith(b'{"type":"%b"' % kind)][place]
    text[at] = text[at][:-1]
    path.write_bytes(b"\n".join(text))
    return at + 1


def test_earlier_readings_and_curves_are_not_parsed_and_not_missed(ranks, monkeypatch):
    whole = report_of()
    monkeypatch.setattr(lines, "_PIECE_BYTES", 1000)
    kinds = [type(line) for batch in lines.Lines(ranks[0].path).unread(briefly=True) for line in batch]
    assert kinds.count(lines.EarlierReading) > kinds.count(lines.Reading) > 0
    assert report_of() == whole
    assert (whole["scalars"]["score"]["min"], whole["scalars"]["score"]["last"]) == (0, STEPS - 100)


@pytest.mark.parametrize(("kind", "place"), [(b"curves", 1), (b"reading", 1), (b"reading", -1)])
def test_damage_is_found_in_any_of_them(ranks, short_pieces, kind, place):
    number = cut_short(ranks[0].path, kind, place)
    found = report_of()
    assert found["missing"] == [f"rank-0.jsonl: 1 damaged line left out ({number:,})"]
    assert (found["scalars"]["score"]["rank"], found["scalars"]["score"]["last"]) == (0, STEPS - 100)


@pytest.fixture
def short_history(monkeypatch):
    monkeypatch.setattr(compact, "_MAX_ROWS", 16)
    monkeypatch.setattr(lines, "_PIECE_BYTES", 3000)


def test_progress_lines_that_the_history_drops_are_not_parsed_and_not_missed(ranks, short_history, monkeypatch):
    batches = lines.Lines(ranks[0].path).unread(briefly=True, wanted=lambda: slice(0, None, 4))
    assert None in next(batch[0].rows for batch in batches if type(batch[0]) is lines.EarlierProgress)
    skimmed = Rank(ranks[0].path)
    monkeypatch.setattr(lines, "_PIECE_BYTES", 2**30)
    whole = Rank(ranks[0].path)
    assert (skimmed.latest, skimmed.after_warm_up) == (whole.latest, whole.after_warm_up)
    for field in lines.Progress._fields:
        assert_array_equal(skimmed.column(field), whole.column(field))


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-1], lambda text: text.replace(b",", b"\0,", 1), lambda text: b"[1," + text.split(b",", 9)[9]],
    ids=["cut", "garbled", "run together"],
)
def test_damage_is_found_in_a_progress_line_that_the_history_drops(ranks, short_history, damage):
    text = ranks[0].path.read_bytes().split(b"\n")
    at = [at for at, line in enumerate(text) if line.startswith(b"[")][201]
    ranks[0].path.write_bytes(b"\n".join([*text[:at], damage(text[at]), *text[at + 1 :]]))
    assert report_of()["missing"] == [f"rank-0.jsonl: 1 damaged line left out ({at + 1:,})"]


def test_the_packed_values_of_a_later_rank_are_reported_followed_and_replayed(rank, receiver, monkeypatch):
    rank(rank=0, ranks=2).train(200).end()
    second = rank(rank=1, ranks=2).log({"score": 1}).train(100)
    followed = Rank(second.path)
    assert followed.whole_reading().extremes["score"].last[2] == 1
    second.log({"score": 3}).train(50).log({"score": 2}).train(50).end()
    followed.catch_up()
    assert (followed.reading.extremes, followed.whole_reading().extremes["score"].last[2]) == ({}, 2)
    assert {"rank": 1, "min": 1, "max": 3, "last": 2}.items() <= report_of()["scalars"]["score"].items()
    for name, value in receiver.variables.items():
        monkeypatch.setenv(name, value)
    command("replay")
    assert [each.value for each in receiver.telemetry.all_points if each.name == "training.scalar"][-1] == 2


@pytest.mark.subprocess
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_several_processes_read_what_one_does(ranks, monkeypatch):
    ranks[1].path.write_text("no record\n")
    alone, pools, pool = report_of(), [], concurrent.futures.ProcessPoolExecutor
    monkeypatch.setattr(reading, "_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *given: pools.append(given) or pool(*given))
    assert (report_of(), len(pools)) == (alone, 1)
    assert [each["step"] for each in alone["checkpoints"]] == [100, 200, 300, 400]
    assert "rank-1.jsonl is not a run record" in alone["missing"][1]
    with ranks[2].path.open("ab") as file:
        file.write(b"x" * 2 * MAX_LINE_BYTES)
    assert "is longer than the limit" in command("report", code=2)[1]
