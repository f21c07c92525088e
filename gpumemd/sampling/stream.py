"""The sampler of the daemon and of `run`, which sends its parent all that it reads."""

import contextlib
import socket
import traceback
from typing import Any

from gpumemd.sampling.children.channel import Channel, wait_for_news
from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.nvml.driver import Driver, DriverError
from gpumemd.sampling.readings import DriverFailed, SampleNow, SamplerError
from gpumemd.sampling.sampler import Sampler


def stream(api: Any, line: socket.socket) -> None:
    """Until the parent closes the line, or a fresh NVML is needed."""
    channel = Channel(line)
    assignment, heartbeat_descriptor = channel.receive()
    try:
        with contextlib.closing(Driver(api)) as driver:
            sampler = Sampler(driver, assignment, channel.send, Heartbeat(heartbeat_descriptor))
            while not sampler.is_spent:
                pause = sampler.work()
                if (
                    not sampler.is_spent
                    and wait_for_news([line], pause)
                    and isinstance(channel.receive(), SampleNow)
                ):
                    sampler.sample_now()
    except DriverError as error:
        channel.send(error.failure)
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        channel.send(SamplerError(traceback.format_exc()))
        channel.send(DriverFailed(f"the sampler failed with {type(error).__name__}", is_ours=True))
