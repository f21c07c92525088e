"""Query parameters: which are taken, and what they find."""

import contextlib
import time
from datetime import datetime, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumemd.daemon.storage.database import Database
from gpumemd.model import Exit, Incident, Owner, PeakOnGpu
from gpumemd.units import GIB
from gpumemd.web.moments import parse_moment
from harness import pool

NOW = 1_800_000_000
GONE = "GPU-00000000-1111-2222-3333-abcdefabcdef"


def local(*parts):
    return datetime(*parts).timestamp()


def utc(*parts):
    return datetime(*parts, tzinfo=timezone.utc).timestamp()


@pytest.mark.parametrize(
    ("texts", "moment"),
    [
        (["20270101", "2027-01-01", "2027/1/1", "2027.01.01", "2027-01", " 2027\r\n"], local(2027, 1, 1)),
        (["202701310930", "20270131093000", "20270131T0930", "2027-01-31 9:30"], local(2027, 1, 31, 9, 30)),
        (["2027-01-31t09:30z", "2027-01-31 09:30:00 UTC", "20270131T113000+0200"], utc(2027, 1, 31, 9, 30)),
        (["2027-01-31T11:30 02:00", "2027-01-31 04:30:00 -05"], utc(2027, 1, 31, 9, 30)),
        (["2027-01-31T09:30:00.500000000Z"], utc(2027, 1, 31, 9, 30) + 0.5),
        (["1w", "1W", "7 days ago", "-168h", "now-1w", "6d24h"], NOW - 7 * 86400),
        (["now", "1800000000", "1800000000.0", "1800000000000"], NOW),
        (["0"], 0),
    ],
)
def test_times_as_people_type_them(texts, moment):
    assert [parse_moment(text, NOW) for text in texts] == [moment] * len(texts)


@pytest.mark.parametrize("text", ["", "20271301", "2027-02-30", "01/02/2027", "-5", "nan", "1e9", "2 moons"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        parse_moment(text, NOW)


@given(st.datetimes(datetime(1980, 1, 1), datetime(2090, 1, 1)), st.integers(-720, 720))
def test_any_iso_time_is_read_exactly(moment, minutes):
    text = f"{moment.isoformat()}{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
    assert parse_moment(text, NOW) == pytest.approx(datetime.fromisoformat(text).timestamp(), abs=1e-3)


def test_a_filter_that_a_route_lacks_or_that_is_repeated_is_refused(daemon):
    for query, cause in {
        "snapshot?user=x": "no filter 'user'",
        "gpus?pid=1": "no filter 'pid'; it has gpu",
        "processes?since=1h": "no filter 'since'",
        "history?limit=1": "no filter 'limit'",
        "incidents/ffffffff?gpu=0": "no filter 'gpu'",
        "exited?user=a&user=b": "user: a filter may be given only once",
    }.items():
        response = daemon.http.get(f"/v1/{query}")
        assert (response.status_code, cause in response.json()["detail"]) == (422, True), query


def test_a_uuid_finds_its_cards_records_after_a_renumbering(gpu, serve, scratch):
    now, cards = time.time(), [(0, GONE), (1, gpu.uuid)]
    with contextlib.closing(Database(scratch / "state")) as stored:
        for index, uuid in cards:
            peaks = (PeakOnGpu(gpu=index, uuid=uuid),)
            common = {"pid": index + 1, "owner": Owner()}
            stored.write(
                [
                    Incident(
                        id=uuid,
                        kind="oom",
                        time=now,
                        last_time=now,
                        gpu=index,
                        uuid=uuid,
                        verdict="",
                        **common,
                    )
                ],
                [Exit(gpus=(index,), peaks_by_gpu=peaks, first_seen_at=now, ended_at=now, **common)],
            )
    daemon = serve()
    for index, uuid in cards:
        for route in ("/v1/incidents", "/v1/exited"):
            for name in (uuid, uuid.upper(), uuid.lower(), uuid[4:], index):
                assert [each["pid"] for each in daemon.get(route, gpu=name)] == [index + 1]
    assert daemon.get("/v1/gpus", gpu=GONE) == daemon.get("/v1/history", gpu=GONE) == []
    assert daemon.http.get("/v1/exited?gpu=first").status_code == 404


def test_a_mig_uuid_finds_its_instance_and_a_cards_uuid_all_of_them(node, gpu, serve):
    instances = [gpu.add_mig_instance(10 * GIB) for _ in range(2)]
    pids = [node.start_process("job") for _ in instances]
    for instance, pid in zip(instances, pids, strict=True):
        instance.hold(pid, GIB)
    daemon = serve()
    for instance, pid in zip(instances, pids, strict=True):
        daemon.put(str(pid), pid=pid, pools=[pool(gpu=instance.uuid)])
    for route in ("/v1/processes", "/v1/clients"):
        assert [each["pid"] for each in daemon.get(route, gpu=instances[1].uuid.lower())] == pids[1:]
        assert [each["pid"] for each in daemon.get(route, gpu=gpu.uuid)] == pids
    assert [each["uuid"] for each in daemon.get("/v1/gpus", gpu=instances[1].uuid)] == [gpu.uuid]
    assert "gpu" in {each["kind"] for each in daemon.get("/v1/history", gpu=instances[1].uuid)}
