"""A real Prometheus."""

import contextlib

from deploy_tools import get, running, status

from harness import wait_for

ADDRESS = "127.0.0.1:9090"


@contextlib.contextmanager
def prometheus(config, directory, *more_flags):
    flags = (f"--config.file={config}", f"--storage.tsdb.path={directory}", f"--web.listen-address={ADDRESS}")
    with running("prometheus", *flags, *more_flags):
        wait_for(lambda: status(f"http://{ADDRESS}/-/ready") == 200)
        yield


def api(path, **params):
    answer = get(f"http://{ADDRESS}/api/v1/{path}", params=params).json()
    assert answer["status"] == "success", (answer, params)
    return answer["data"]


def query(expression, **params):
    return api("query", query=expression, **params)["result"]
