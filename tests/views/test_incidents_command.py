import json
import re

from scenes import ESCAPES, MARKUP, address_of, another_node, crowd_out, raise_xids, serve_without_store
from terminal import Terminal

from harness import gpumemd, wait_for


def incidents(daemon, *args):
    return gpumemd("incidents", "--url", daemon.url, *args)


def listed(daemon, *args):
    return re.findall(r"^[0-9a-f]{8}", incidents(daemon, *args).stdout, re.MULTILINE)


def test_lists_verdicts_and_filters_them(node, gpu, daemon):
    assert incidents(daemon).stdout == "No incident is on record.\n"
    oom = crowd_out(node, gpu, daemon)
    raise_xids(gpu, daemon, [79])
    xid = daemon.get("/v1/incidents")[0]

    output = incidents(daemon).stdout
    row = rf"{oom['id']}  [\d-]+ [\d:]+  out of memory +0 +1  neighbour  SIMULATED *\n  "
    assert re.search(row + re.escape(oom["verdict"]), output)
    assert output.index(xid["verdict"]) < output.index(oom["verdict"])
    assert listed(daemon, "--slurm-job", 4242, "--gpu", gpu.uuid, "--since", "1w") == [xid["id"], oom["id"]]
    assert listed(daemon, "--slurm-job", 4243) == [xid["id"]]
    assert incidents(daemon, "--until", "1h").stdout == "No incident matches.\n"
    newest = incidents(daemon, "--limit", 1)
    assert (xid["id"] in newest.stdout, oom["id"] in newest.stdout) == (True, False)
    assert "older" in newest.stderr


def test_explains_one_incident(node, gpu, daemon):
    incident = crowd_out(node, gpu, daemon)
    output = incidents(daemon, incident["id"]).stdout

    assert incident["verdict"] in output
    assert "SIMULATED" in output
    assert f"{daemon.url}/#incident/{incident['id']}" in output
    assert re.search(r"Requested +2\.0 GiB\nUsed +79\.0 GiB of 79\.5 GiB\nFree +544\.0 MiB", output)
    assert re.search(r"culprit +\d+  sweep\.py +Slurm job 4243  59\.0 GiB  59\.0 GiB +- +- +█+\n", output)
    assert re.search(r"failed +\d+  finetune +Slurm job 4242  20\.0 GiB .* 18\.0 GiB  1\.0 GiB +▃+\n", output)


def test_explains_an_incident_of_which_little_is_known(node, serve):
    daemon = serve()
    daemon.put("lonely", ooms=[{"count": 3}])
    (incident,) = wait_for(lambda: daemon.get("/v1/incidents"))
    output = incidents(daemon, incident["id"]).stdout
    assert "3 times until" in output
    assert re.search(r"GPU +-\nCause +not known\nRequested +-\nUsed +- of -\n", output)


def test_names_stay_text_and_lines_fit_a_terminal(node, gpu, daemon):
    incident = crowd_out(node, gpu, daemon, script=ESCAPES, name=MARKUP)
    for args in ([], [incident["id"]]):
        with Terminal("incidents", "--url", daemon.url, *args) as terminal:
            assert terminal.exit_status() == 0
            assert MARKUP in terminal.screen
            assert r"\x1b]0;title\x07" in terminal.screen
            assert "\x07" not in terminal.output
            assert max(map(len, terminal.screen.splitlines())) <= 80


def test_refusals_are_one_line(daemon):
    for args, status, message in [
        (["ffffffff"], 1, "there is no incident 'ffffffff'"),
        (["--user", ""], 2, "Invalid value for '--user': it is empty"),
        (["--since", "yesterday"], 1, "since: 'yesterday' is not a time"),
        (["ffffffff", "--gpu", "0"], 2, "give an ID or filters, not both"),
    ]:
        result = incidents(daemon, *args)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
        assert result.stderr.startswith(f"gpumemd: {message}")


def test_an_empty_list_is_not_trusted_while_the_store_is_down(gpu, serve, scratch):
    assert "The store is down" in incidents(serve_without_store(serve, scratch)).stderr


def test_reads_several_nodes_and_prints_json(gpu, daemon, scratch, cleanup):
    _, far_gpu, far = another_node(scratch, cleanup)
    raise_xids(gpu, daemon, [31])
    raise_xids(far_gpu, far, [32])
    raise_xids(gpu, daemon, [33])
    found = json.loads(incidents(daemon, "--url", far.url, "--json", "--limit", 2).stdout)
    assert [(each["xid"], each["node"]) for each in found] == [
        (33, address_of(daemon)),
        (32, address_of(far)),
    ]
    assert re.search(
        rf"Xid 31.*{address_of(far)}\n.*Xid 32", incidents(daemon, "--url", far.url).stdout, re.S
    )

    wanted = found[1]["id"]
    one = json.loads(incidents(daemon, "--url", far.url, "--json", wanted).stdout)
    assert one == far.get(f"/v1/incidents/{wanted}") | {"node": address_of(far)}
    far.stop()
    assert (
        f"no incident '{wanted}'; {address_of(far)} did not"
        in incidents(daemon, "--url", far.url, wanted).stderr
    )
