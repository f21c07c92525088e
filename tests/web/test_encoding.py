"""Our own writing of samples, against the parsers of Prometheus's client."""

import dataclasses
import typing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics_parser

from gpumemd import explanation, model
from gpumemd import snapshot as snapshot_records
from gpumemd.accounting import explanation_rows, rows, tallies
from gpumemd.model import Owner
from gpumemd.snapshot import Host, Pool, PoolClient, Snapshot
from gpumemd.web.exposition import Exposition

NODE = Snapshot(
    time=1, interval_seconds=1, peak_window_seconds=1, version="0", simulated=False, nvml_up=True,
    store_up=True, oom_events_on_unknown_gpus=0, host=Host(2, 1), gpus=(), processes=(), workloads=(),
    clients=(),
)  # fmt: skip
NAMES = st.text('ab \\"\n{},=#池', min_size=1, max_size=6)


@pytest.mark.parametrize(
    ("accept", "reader"), [("", parser), ("application/openmetrics-text;version=1.0.0", openmetrics_parser)]
)
@given(st.lists(st.tuples(NAMES, st.integers(0, 2**53)), min_size=2, max_size=3))
def test_each_scrape_gives_back_the_names_and_sizes_of_its_snapshot(accept, reader, states):
    snapshots = []
    exposition = Exposition(lambda: snapshots[-1], max_pids=10)
    for name, size in states:
        client = PoolClient(
            id="a", name=name, owner=Owner(), transport="http", allow_trim=False, reported_at=1,
            simulated=False,
            pools=(Pool(name=name, reserved_bytes=size, used_bytes=0),), counters={"cpu": size},
        )  # fmt: skip
        snapshots.append(replace(NODE, clients=(client,)))
        exposition._reuse_until = 0  # A pause for garbage collection can make any scrape look costly.
        text = exposition.render(accept, gzipped=False)[0].decode()
        families = reader.text_string_to_metric_families(text)
        found = {each.name: (each.labels, each.value) for family in families for each in family.samples}
        labels = {"client": name, "client_id": "a"}
        assert found["gpumemd_pool_reserved_bytes"] == (labels | {"pool": name}, size)
        assert found["gpumemd_client_memory_bytes"] == (labels | {"kind": "cpu"}, size)
        assert "gpumemd_pool_limit_bytes" not in text


@pytest.mark.parametrize("module", [model, snapshot_records, explanation, tallies, rows, explanation_rows])
def test_what_is_left_out_as_unknown_can_be_read_back(module):
    records = [each for each in vars(module).values() if dataclasses.is_dataclass(each)]
    optional = [
        (record.__name__, field)
        for record in records
        for field in dataclasses.fields(record)
        if type(None) in typing.get_args(field.type)
    ]
    assert optional
    assert [(name, field.name) for name, field in optional if field.default is not None] == []
