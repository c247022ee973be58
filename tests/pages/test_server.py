"""What `otel-train serve` answers, and to whom."""

import gzip
import html
import json
import math
import re
import shutil
import socket
import time

import pytest
import requests
from support.fake_record import LONG_AGO, FakeRank, command
from support.monitoring import eventually
from werkzeug.test import Client
from werkzeug.wrappers import Request

from otel_train._internal.core.facts import Script
from otel_train._internal.server import search
from otel_train._internal.server.application import Application
from otel_train._internal.server.guard import Guard
from otel_train._internal.server.library import Library
from otel_train._internal.server.pages import Pages


def client_of(folder, address="127.0.0.1"):
    guard = Guard(address, address, 6116, wants_token=False)
    return Client(Request.application(Application(Pages(Library(folder)), guard).answer)), guard


@pytest.fixture
def get(tmp_path):
    client, _ = client_of(tmp_path)

    def page(address="", status=200):
        """Once the server has noticed what the test has done."""

        def ready():
            found = client.get(f"/{address}")
            return found.status_code == status and "Still reading" not in found.text and found.text

        return html.unescape(eventually(ready))

    return page


def rows(page):
    """Each run's words, by its link."""
    found = re.findall(r'href="(run\?id=\w+)".*?>(.*?)</tr>', page, re.DOTALL)
    return {link: " ".join(re.sub(r"<[^>]*>", " ", row).split()) for link, row in found}


def names(page):
    return [row.split()[0] for row in rows(page).values()]


def loss_in(page):
    return json.loads(re.search(r'<script type="application/json">(.*?)</script>', page)[1])["traces"][0]


def just_now(seconds):
    return time.time() - LONG_AGO - seconds


def test_the_list_has_every_project_and_those_in_trouble_first(get, tmp_path):
    def project(name):
        return tmp_path / name / ".otel-train"

    FakeRank(project("nlp"), name="done", at=500).train(20).end()
    FakeRank(project("."), name="live", at=just_now(20), total_steps=80).in_job(user="ada").train(20)
    FakeRank(project("vision/outputs/1"), name="blown").train(9).train(1, loss=math.nan).end()
    for number in range(4):
        FakeRank(tmp_path / "records", name="slow", rank=number, ranks=4).train(30, data=0.5 * (number == 2)).end()
    for hidden in ".git", "env/lib":
        FakeRank(project(hidden), name="unseen").train(1).end()
    (tmp_path / "env" / "pyvenv.cfg").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert names(get()) == ["blown", "slow", "live", "done"]
    blown, slow, live, _ = rows(get()).values()
    assert "vision/outputs/1" in blown
    assert "Diverged at step 10" in blown
    assert "rank 2 on node0" in slow
    assert re.search("step 20 of 80 60.0 s .* ada", live)


def test_a_folder_of_data_is_not_read_to_its_end_and_records_may_be_on_another_disk(get, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MAX_FILES", 3)
    FakeRank(tmp_path / ".scratch", name="linked").train(1).end()
    (tmp_path / "data").mkdir()
    for number in range(50):
        (tmp_path / "data" / f"{number}.jpg").touch()
    (tmp_path / "data" / ".otel-train").symlink_to(tmp_path / ".scratch")
    assert names(get()) == ["linked"]


def test_runs_are_filtered_and_ranked_and_a_doubtful_filter_says_why(get, rank):
    for at, (lr, value) in enumerate({0.1: 0.5, 0.2: 0.3, 0.3: 0.4}.items()):
        fake = rank(id=f"run{at}", at=100 * at)
        fake.run.script = Script({"lr": lr, "seed": 1})
        fake.train(10).log({"val/loss": value}).end()

    def shown(query):
        return [row.split()[1] for row in rows(get(query)).values()]

    assert shown("") == ["lr=0.3", "lr=0.2", "lr=0.1"]
    assert shown("?where=lr<0.25,+seed=1") == ["lr=0.2", "lr=0.1"]
    assert shown("?metric=Val_Loss") == ["lr=0.2", "lr=0.3", "lr=0.1"]
    assert shown("?q=TOY+run1") == shown("?q=lr=0.2") == ["lr=0.2"]
    assert "No run matches 'nothing'" in get("?q=nothing")
    assert "The comma in lr=0,1 is ambiguous" in get("?where=lr=0,1")
    assert "Expected an option and its value" in get("?where=lr")
    assert "3 runs, ranked by val/loss" in get(re.search(r'href="(compare.*?)"', get())[1])


def test_a_link_follows_its_job_through_a_restart_and_one_attempt_can_be_asked_for(get, rank):
    rank().train(20).checkpoint().train(5).end("interrupted", "SIGTERM")
    (link,) = rows(get())
    assert "Preempted" in get(link)
    second = rank(id="b", at=just_now(5)).load().train(5)
    eventually(lambda: "running for" in get(link))
    second.train(5).end()
    eventually(lambda: "completed after 35.0 s in 2 attempts" in get(link))
    assert loss_in(get(link))["steps"] == list(range(1, 31))
    assert list(rows(get())) == [link]
    assert loss_in(get(f"{link}&attempt=1"))["steps"] == list(range(1, 26))
    assert "There is no attempt 3" in get(f"{link}&attempt=3", 422)
    shutil.rmtree(second.path.parents[1] / "a")
    eventually(lambda: "completed after 10.0 s" in get(link))


@pytest.mark.any_release
def test_a_zoom_gets_every_point_that_the_record_has_in_its_range(get, rank):
    fake = rank()
    for step in range(8000):
        fake.step(0.001, loss=1 + step * 7919 % 100 / 100)
    fake.end()
    recorded = [json.loads(line)["step"] for line in command("export", "--metric", "loss", "--jsonl")[0].splitlines()]
    (link,) = rows(get())
    whole, zoomed = loss_in(get(link)), loss_in(get(f"{link}&zoom=steps~900~3000"))
    assert (whole["isCut"], zoomed["isCut"], len(whole["steps"]) < len(recorded)) == (True, False, True)
    assert [each for each in zoomed["steps"] if 900 <= each <= 3000] == [e for e in recorded if 900 <= e <= 3000]
    assert 1400 < zoomed["thinnedFrom"] < 1600


def test_a_damaged_or_deleted_record_is_a_message(get, rank):
    first, second = rank(name="first").train(20).end(), rank(id="b", name="second", at=99).train(20).end()
    other, link = rows(get())
    text = first.path.read_bytes()
    first.path.write_bytes(text.replace(b"\n[", b"\n?[", 1))
    eventually(lambda: "1 damaged line left out" in get(link))
    first.path.write_bytes(b"\0" * 99)
    assert "is not a run record" in get(link, 422)
    eventually(lambda: "1 record can't be read" in get())
    assert names(get()) == ["second"]
    first.path.write_bytes(text)
    assert "Healthy" in get(link)
    shutil.rmtree(second.path.parent)
    assert "has been deleted" in get(other, 404)


@pytest.mark.parametrize(
    ("address", "status"),
    [
        ("run?id=../../etc/passwd", 404),
        ("scripts/../templates/base.html", 404),
        (".otel-train/a/rank-0.jsonl", 404),
        ("compare", 400),
        ("run?id=a&zoom=steps~1~nan", 400),
        ("run?id=a&attempt=x", 400),
        ("run?id=a&metric=nothing", 422),
    ],
)
def test_a_bad_address_is_a_message(get, rank, address, status):
    rank().train(3).end()
    assert 'id="message"' in get(address, status)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[(each, 200) for each in ("localhost:9000", "127.0.0.1:6116", "[::1]:6116", "LOCALHOST")],
        *[
            (each, 403)
            for each in ("example.org", "localhost.example.org", "192.0.2.1", "x@localhost", "localhost/", "")
        ],
    ],
)
def test_a_foreign_host_is_refused(tmp_path, host, status):
    client, _ = client_of(tmp_path)
    assert client.get("/", environ_overrides={"HTTP_HOST": host}).status_code == status


def test_any_address_but_loopback_needs_the_token(tmp_path, rank):
    rank(name="private").train(3).end()
    client, guard = client_of(tmp_path, "192.0.2.1")
    for address in "/", "/run?id=a", "/?token=", "/?token=wröng", "/scripts/live.js":
        refused = client.get(address, base_url="http://192.0.2.1:6116")
        assert (refused.status_code, "private" in refused.text) == (401, False)
    assert client.get(f"/?token={guard.token}", base_url="http://example.org").status_code == 403
    assert client.get("/", headers={"Authorization": f"Bearer {guard.token}"}).status_code == 200
    moved = client.get(f"/run?id=a&token={guard.token}")
    assert (moved.headers["Location"], "HttpOnly" in moved.headers["Set-Cookie"]) == ("./run?id=a", True)
    eventually(lambda: "private" in client.get("/run?id=a").text)


def test_the_command_listens_on_loopback_only_reads_and_sends_a_page_only_if_it_has_changed(serve, rank, tmp_path):
    def files():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in tmp_path.rglob("*")}

    rank().train(20).end()
    before, address = files(), serve()
    assert address.startswith("http://127.0.0.1:")
    page = requests.get(f"{address}run?id=a", stream=True)
    assert b"Healthy" in gzip.decompress(page.raw.read())
    assert requests.get(page.url, headers={"If-None-Match": page.headers["ETag"]}).status_code == 304
    assert [requests.request(method, address).status_code for method in ("POST", "DELETE")] == [405, 405]
    assert files() == before
    guarded = serve("--token")
    assert [requests.get(each).status_code for each in (guarded.partition("?")[0], guarded)] == [401, 200]


def test_a_port_in_use_or_a_missing_folder_is_one_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in command("serve", "--port", taken.getsockname()[1], code=2)[1]
    assert "nowhere is not a folder" in command("serve", "--dir", "nowhere", code=2)[1]
    assert "expected a port" in command("serve", "--port", "70000", code=2)[1]
