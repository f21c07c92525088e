"""Names, kernel modules and pods, from the texts that the host gives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumemd.sampling.host.cgroups import parse_cgroups
from gpumemd.sampling.host.names import program_name
from gpumemd.sampling.host.owners import Owners
from gpumemd.sampling.host.procfs import translates_pids

ID, INNER, UID = "0123456789abcdef" * 4, "f" * 64, "0b1c2d3e-0000-4000-8000-123456789abc"


@pytest.mark.parametrize(
    ("title", "command", "name"),
    [
        ("VLLM::Worker_TP1", "VLLM::Worker_TP", "VLLM::Worker_TP1"),
        ("VLLM::Worker_TP1 --key=SECRET", "python3", "VLLM::Worker_TP1"),
        ("job SECRET", "job SECRET", "job"),
        ("gunicorn: worker [SECRET]", "gunicorn: worke", "gunicorn"),
        ("/opt/bin/a-program-with-a-long-name\0SECRET", "a-program-with-", "a-program-with-a-long-name"),
        ("/opt/chrome --dir=/SECRET/x", "chrome", "chrome"),
        ("/home/SECRET dir/render", "render", "render"),
        ("/bin/sh\0/SECRET/start.sh", "start.sh", "start.sh"),
        ("python3\0train.py\0SECRET", "pt_main_thread", "train.py"),
        ("", "stuck", "stuck"),
    ],
)
def test_a_title_shows_its_whole_first_word(title, command, name):
    assert program_name(title.split("\0"), command) == name


@given(st.text("ab:/.-_", min_size=1), st.sampled_from([" ", "\t", "\0"]), st.text())
def test_no_argument_of_a_title_gets_out(word, separator, rest):
    title = f"{word}{separator}SECRET{rest}"
    assert "S" not in program_name(title.split("\0"), title.partition("\0")[0][:15])


@pytest.mark.parametrize(
    ("version", "module", "translates"),
    [
        ("535.113.01", "NVIDIA UNIX Open Kernel Module for x86_64", True),
        ("535.104.05", "NVIDIA UNIX Open Kernel Module for x86_64", False),
        ("580.95.05", "NVIDIA UNIX x86_64 Kernel Module", False),
        ("580.95.05", None, True),
        ("550.54.15", None, False),
        (None, None, False),
    ],
)
def test_only_the_open_kernel_module_translates_pids(version, module, translates):
    assert translates_pids(version, module) == translates


@pytest.mark.parametrize("pod_length", [20, 190, 230, 253])
@pytest.mark.parametrize("inside", ["", f"/docker/{INNER}"])
def test_a_pod_is_named_however_short_its_link_was_cut_and_whatever_runs_inside(pod_length, inside, tmp_path):
    pod = "p" * pod_length
    link = f"{pod}_team_main-{ID}"[:251] + ".log"
    (tmp_path / link).symlink_to(f"/var/log/pods/team_{pod}_{UID}/main/0.log")
    placement = parse_cgroups(f"0::/kubepods/burstable/pod{UID}/{ID}{inside}\n")
    owner = Owners(str(tmp_path)).of_process(0, placement).owner
    assert (owner.namespace, owner.pod, owner.container, owner.container_id) == ("team", pod, "main", ID)
