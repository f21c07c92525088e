"""What the terminal and the page call the parts of a job's record. The page has them in wording.js."""

from typing import Literal, NamedTuple


class StateWording(NamedTuple):
    name: str
    look: Literal["good", "plain", "warn", "bad"]


# A job's state is "running", else its ending, else "ended". Of a job on several nodes, the first here counts.
JOB_STATES = {
    "running": StateWording("running", "good"),
    "out_of_memory": StateWording("out of memory", "bad"),
    "out_of_host_memory": StateWording("out of host memory", "bad"),
    "failed": StateWording("failed", "bad"),
    "killed": StateWording("killed", "warn"),
    "ended": StateWording("ended", "plain"),
    "completed": StateWording("completed", "plain"),
}
HOST_MEASURES = {
    "working_set": "its cgroup's working set",
    "estimate": "shared pages counted once",
    "rss": "sum of RSS",
    "pss": "sum of PSS",
    "uss": "sum of USS",
}
