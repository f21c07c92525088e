import json
import os
import re
import signal
import socket

import psutil
import pynvml
import pytest
from scenes import (
    ESCAPES,
    MARKUP,
    UNSEEN_GPU,
    add_unusual_gpus,
    address_of,
    another_node,
    hold,
    serve_without_store,
    start_job,
    train,
)
from terminal import Terminal

from gpumemd.units import GIB
from harness import gpumemd, pool, wait_for

LEAVE_ALTERNATE_SCREEN = "\x1b[?1049l"


def top(daemon, **options):
    result = gpumemd("top", "--url", daemon.url, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def cells(output, marker):
    """Of the one line that has the marker."""
    (line,) = [line for line in output.splitlines() if marker in line]
    return re.split(r" {2,}", line.strip())


def test_shows_the_ledger_of_a_gpu_its_process_and_its_pools(node, gpu, daemon):
    pid = train(node, gpu, daemon)
    output = top(daemon)

    assert "SIMULATED" in output
    assert "\x1b" not in output
    _, _, bar, *figures = cells(output, "Simulated H100")
    assert bar == "█" * 10 + "▒" * 4 + "▓" + "·" * 9 + "┃" + "·" * 15  # A cell is 2 GiB.
    assert figures == ["30.0 GiB", "49.5 GiB", "50.0 GiB", "80.0 GiB", "0 B", "480.0 MiB", "40%"]
    assert cells(output, "train.py") == [
        *("0", str(pid), "train.py", "root", "Slurm job 7"),
        *("30.0 GiB", "20.0 GiB", "8.0 GiB", "2.0 GiB", "50.0 GiB", "1.0 GiB", "40%"),
    ]
    assert cells(output, "└ kv") == ["└ kv in pytorch", "10.0 GiB", "4.0 GiB", "6.0 GiB", "4.0 GiB"]
    assert cells(output, "trainer")[:8] == [
        "host",
        str(pid),
        "trainer",
        "root",
        "Slurm job 7",
        "-",
        "1.0 GiB",
        "2.0 GiB",
    ]


def test_shows_what_is_not_known_as_a_dash(node, serve):
    add_unusual_gpus(node)
    daemon = serve()
    overfull = start_job(node, "overfull.py", 4)
    node.gpus[2].hold(overfull, GIB)
    daemon.put("managed", pid=overfull, pools=[pool("managed", node.gpus[2].uuid, 9 * GIB, 7 * GIB)])
    daemon.put("sidecar", pools=[pool("arena", UNSEEN_GPU, 2 * GIB, GIB)])
    daemon.next_sample()
    output = top(daemon)

    instance = cells(output, node.gpus[0].mig[1].uuid[:12])
    assert (instance[0], instance[3:7]) == ("0:1", ["6.0 GiB", "-", "-", "40.0 GiB"])
    assert cells(output, "sliced.py")[0] == "0:1"
    assert cells(output, "  1  Simulated")[6] == "-"
    assert "GPU 1 shares the host's memory" in output
    assert cells(output, "vague.py")[5:10] == ["-"] * 5
    assert cells(output, "overfull.py")[5:9] == ["1.0 GiB", "7.0 GiB", "2.0 GiB", "-"]
    assert cells(output, "sidecar")[:8] == ["?", "-", "sidecar", "-", "-", "-", "1.0 GiB", "1.0 GiB"]
    assert cells(output, "└ arena")[1] == f"on {UNSEEN_GPU}"


def test_names_stay_text_in_any_locale(node, gpu, daemon):
    gpu.hold(node.start_process(ESCAPES), GIB)
    daemon.put("hostile", name=MARKUP, pools=[pool(f"池{ESCAPES}\n")])
    daemon.next_sample()
    with Terminal("top", "--once", "--url", daemon.url, columns=200) as terminal:
        assert terminal.exit_status() == 0
        assert MARKUP in terminal.screen
        assert terminal.screen.count(r"\x1b]0;title\x07\x1b[2J") == 2
        assert "\x07" not in terminal.output
    assert MARKUP in top(daemon, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_tells_of_each_thing_that_is_down(node, gpu, serve, scratch):
    daemon = serve_without_store(serve, scratch)
    output = top(daemon)
    assert "The store is down" in output
    assert "No process is on a GPU." in output

    gpu.fail(pynvml.NVML_ERROR_GPU_IS_LOST)
    daemon.wait_for_metric("gpu_up", 0)
    output = top(daemon)
    assert "GPU 0 is down" in output
    assert cells(output, "Simulated H100")[2:] == ["-"] * 7
    assert "No process is known." in output


def test_tells_that_nvml_is_down(node, serve):
    node.driver_fault = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    node.save()
    assert "NVML is down: " in top(serve())


def test_fits_scrolls_and_follows_a_terminal(node, gpu, daemon):
    for i in range(40):
        gpu.hold(start_job(node, f"a-job-with-a-long-name-{i:02}.py", i), GIB - i * 2**20)
    daemon.next_sample()
    with Terminal("top", "--url", daemon.url) as terminal:
        screen = terminal.wait_for("00.py")
        assert len(screen.splitlines()) == 24
        assert re.search(r"a-job\S*…\S*00\.py  root  0 +1\.0G +- .*(0%|idle \d+s) *\n", screen)
        assert "39.py" not in screen

        terminal.type("G")
        screen = terminal.wait_for("39.py")
        assert "SIMULATED" in screen
        assert "MEMORY" in screen

        terminal.type("\x1b[5~\x1b[5~")
        gpu.hold(start_job(node, "newcomer.py", 99), 2 * GIB)
        terminal.wait_for("newcomer.py")

        terminal.resize(60, 160)
        terminal.wait_for("a-job-with-a-long-name-39.py")

        terminal.type("q")
        assert terminal.exit_status() == 0
        assert terminal.echoes


def test_marks_old_figures_and_outlasts_the_daemon(node, gpu, serve):
    daemon = serve()
    gpu.hold(start_job(node, "train.py", 7), GIB)
    with Terminal("top", "--url", daemon.url) as terminal:
        terminal.wait_for("train.py")
        daemon.stop()
        assert "train.py" in terminal.wait_for("STALE: these are the last figures")
        serve("--listen", daemon.url.removeprefix("http://"))
        wait_for(lambda: "STALE" not in terminal.screen)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_gives_the_terminal_back(daemon, how, status):
    with Terminal("top", "--url", daemon.url) as terminal:
        terminal.wait_for("q quits")
        terminal.process.send_signal(signal.SIGTSTP)
        wait_for(lambda: terminal.output and psutil.Process(terminal.process.pid).status() == "stopped")
        assert terminal.echoes
        assert terminal.output.count(LEAVE_ALTERNATE_SCREEN) == 1

        frames = terminal.output.count("q quits")
        terminal.process.send_signal(signal.SIGCONT)
        wait_for(lambda: terminal.output.count("q quits") > frames)
        assert not terminal.echoes

        terminal.process.send_signal(how)
        assert terminal.exit_status() == status
        assert terminal.echoes
        assert terminal.output.count(LEAVE_ALTERNATE_SCREEN) == 2


def scripts(output):
    return re.findall(r"(\w+)\.py", output.partition("PROCESS")[2])


@pytest.fixture
def crowd(node, serve):
    """Four processes of three users, of which one is in a MIG instance."""
    first, second, split = node.add_gpu(), node.add_gpu(), node.add_gpu()
    first.hold(start_job(node, "a.py", 100), 2 * GIB, busy=90)
    second.hold(start_job(node, "b.py", 99, uid=4321), 3 * GIB)
    second.hold(
        node.start_process("python", "c.py", cgroup=node.start_pod("ml", "chat-0", "main")), GIB, busy=9
    )
    split.add_mig_instance(10 * GIB)
    split.add_mig_instance(10 * GIB).hold(node.start_process("python", "d.py", uid=5678), 4 * GIB)
    daemon = serve()
    daemon.next_sample()
    return daemon


def test_sorts_and_filters(node, crowd):
    (lone,) = crowd.get("/v1/jobs", user=5678)
    for flags, names in {
        "--sort Memory": "dbac",
        "--sort memory --reverse": "cabd",
        "--sort job --gpu 0 --gpu 1": "bac",
        "--user 4321,5678": "bd",
        f"--job 100 --job ML/chat-0 --job {lone['id']}": "acd",
        "--job chat-0 --user 4321": "",
        "--gpu 2": "d",
        "--gpu 2:1": "d",
        "--gpu 2:0": "",
        f"--gpu {node.gpus[1].uuid.upper()} --user root": "c",
    }.items():
        output = gpumemd("top", "--url", crowd.url, *flags.split()).stdout
        assert (scripts(output), "No process matches." in output) == (list(names), not names), flags
    assert output.count("Simulated H100") == 1


def test_prints_json_that_is_sorted_and_filtered_too(crowd):
    snapshot = json.loads(gpumemd("top", "--url", crowd.url, "--json", "--gpu", 1, "--sort", "busy").stdout)
    assert snapshot["node"] == snapshot["host"]["name"] == socket.gethostname()
    assert [row["name"] for row in snapshot["rows"]] == ["c.py", "b.py"]
    assert [len(snapshot[part]) for part in ("gpus", "processes", "workloads")] == [1, 2, 2]


def test_keys_sort(crowd):
    with Terminal("top", "--url", crowd.url, "--sort", "job") as terminal:
        assert socket.gethostname() in terminal.wait_for("sort: job").splitlines()[0]
        terminal.type("\x1b[C")
        assert scripts(terminal.wait_for("sort: memory")) == list("dbac")
        terminal.type("r")
        assert scripts(terminal.wait_for("reversed")) == list("cabd")


def test_shows_several_nodes_and_one_that_hangs_hides_no_other(node, gpu, daemon, scratch, cleanup):
    far_node, far_gpu, far = another_node(scratch, cleanup)
    near_pid = hold(daemon, gpu, start_job(node, "near.py", 7), 1)
    hold(far, far_gpu, start_job(far_node, "far.py", 7), 2)
    urls = "--url", daemon.url, "--url", far.url
    output = gpumemd("top", *urls, "--sort", "memory").stdout
    assert scripts(output) == ["far", "near"]
    assert cells(output, "far.py")[0] == address_of(far)

    with Terminal("top", *urls, lines=40) as terminal:
        terminal.wait_for("far.py")
        far.process.send_signal(signal.SIGSTOP)
        gpu.hold(near_pid, 9 * GIB)
        terminal.wait_for("9.0G")
        result = gpumemd("top", *urls, "--json")
        assert "far.py" in terminal.wait_for(f"No answer from {address_of(far)}.")
    answered, silent = json.loads(result.stdout)
    assert (answered["rows"][0]["name"], silent["url"], result.returncode) == ("near.py", far.url, 3)
    assert f"{address_of(far)} did not answer" in result.stderr
