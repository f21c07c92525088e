"""The sampler of the daemon and of `run`, which sends its parent all that it reads."""

import contextlib
import select
import socket
import traceback
from functools import partial
from typing import Any

from gpumemd.heap import release_free_memory
from gpumemd.sampling.children.channel import Channel, wait_for_news
from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.nvml.driver import Driver, DriverError
from gpumemd.sampling.readings import DriverFailed, SampleNow, SamplerError
from gpumemd.sampling.sampler import Listen, Sampler

_SHORTEST_EPOLL_SECONDS = 0.002


def _listener(line: socket.socket, watch_interval: float) -> Listen:
    """A sleep costs less with epoll, but that counts in whole milliseconds."""
    if watch_interval < _SHORTEST_EPOLL_SECONDS:
        return partial(wait_for_news, [line])
    news = select.epoll()
    news.register(line, select.EPOLLIN)
    return partial(news.poll, maxevents=1)


def stream(api: Any, line: socket.socket) -> None:
    """Until the parent closes the line, or a fresh NVML is needed."""
    channel = Channel(line)
    assignment, heartbeat_descriptor = channel.receive()
    listen = _listener(line, assignment.watch_interval)
    try:
        with contextlib.closing(Driver(api)) as driver:
            sampler = Sampler(driver, assignment, channel.send, Heartbeat(heartbeat_descriptor))
            sampler.work()
            release_free_memory()
            while not sampler.is_spent:
                if sampler.wait(listen) and isinstance(channel.receive(), SampleNow):
                    sampler.sample_now()
                sampler.work()
    except DriverError as error:
        channel.send(error.failure)
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        channel.send(SamplerError(traceback.format_exc()))
        channel.send(DriverFailed(f"the sampler failed with {type(error).__name__}", is_ours=True))
