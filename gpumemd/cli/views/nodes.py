"""Asks several daemons at once, so that one that is slow or away hides no other."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

import click

from gpumemd.accounting.wording import STORE_DOWN
from gpumemd.cli.options import DEFAULT_PORT
from gpumemd.cli.text import printable
from gpumemd.cli.views.remote import NodeStatus, RemoteDaemon, as_data
from gpumemd.errors import GpumemdError
from gpumemd.model import Incident, Job

T = TypeVar("T")
Record = TypeVar("Record", Incident, Job)

_INCOMPLETE = 3  # The exit status when some nodes answered and some did not.
_DEADLINE_SECONDS = 15  # A socket's timeout covers neither a name lookup nor an answer that trickles in.


@dataclass(frozen=True)
class Answer(Generic[T]):
    node: str
    url: str
    value: T


@dataclass(frozen=True)
class NoAnswer:
    node: str
    url: str
    error: str

    def __str__(self) -> str:
        return f"{self.node} did not answer: {self.error}"


@dataclass(frozen=True)
class Survey(Generic[T]):
    """What the nodes said. `warnings` are about the nodes that answered."""

    answers: Sequence[Answer[T]]
    unanswered: Sequence[NoAnswer] = ()
    warnings: Sequence[str] = ()

    @property
    def is_of_several(self) -> bool:
        return len({each.url for each in self.answers} | {each.url for each in self.unanswered}) > 1

    def require_an_answer(self) -> None:
        if not self.answers:
            raise GpumemdError("; ".join(dict.fromkeys(each.error for each in self.unanswered)))

    def fail_to_find(self, message: str) -> NoReturn:
        """It may be on a node that did not answer, or that has lost its store."""
        raise GpumemdError(printable("; ".join([message, *map(str, self.unanswered), *self.warnings])))

    def finish(self) -> None:
        """Tell what the output lacks, and exit."""
        for line in (*self.warnings, *(f"gpumemd: {each}" for each in self.unanswered)):
            click.echo(printable(line), err=True)
        raise click.exceptions.Exit(_INCOMPLETE if self.unanswered else 0)


def daemons_at(urls: Iterable[str], token: str | None) -> list[RemoteDaemon]:
    return [RemoteDaemon(url, token) for url in dict.fromkeys(urls)]


def _node_names(hosts: Mapping[str, str | None]) -> dict[str, str]:
    """By URL: each daemon's host name, or its address where that name is not known or not its alone."""
    counts = Counter(hosts.values())
    return {
        url: name if name and counts[name] == 1 else url.partition("://")[2].removesuffix(f":{DEFAULT_PORT}")
        for url, name in hosts.items()
    }


def ask(daemon: RemoteDaemon, question: Callable[[RemoteDaemon], T]) -> Future[T]:
    """On a thread that the program does not wait for at its exit, as it would for an executor's."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(question(daemon))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def survey(
    daemons: Sequence[RemoteDaemon],
    question: Callable[[RemoteDaemon], T],
    host_name: Callable[[T], str | None],
) -> Survey[T]:
    """Raises `GpumemdError` if no node answers."""
    futures = {daemon.url: ask(daemon, question) for daemon in daemons}
    done, _ = wait(futures.values(), _DEADLINE_SECONDS)
    values, errors = {}, {}
    for url, future in futures.items():
        try:
            if future not in done:
                raise GpumemdError(f"the daemon at {url} took more than {_DEADLINE_SECONDS} s")
            values[url] = future.result()
        except GpumemdError as error:
            errors[url] = str(error)
    found = survey_of(list(futures), values, errors, host_name)
    found.require_an_answer()
    return found


def survey_of(
    urls: Sequence[str],
    values: Mapping[str, T],
    errors: Mapping[str, str],
    host_name: Callable[[T], str | None],
) -> Survey[T]:
    """The mappings are by URL. A node that is in both has given figures, and has stopped answering since."""
    names = _node_names({url: host_name(values[url]) if url in values else None for url in urls})
    return Survey(
        [Answer(names[url], url, values[url]) for url in urls if url in values],
        [NoAnswer(names[url], url, errors[url]) for url in urls if url in errors],
    )


def survey_records(daemons: Sequence[RemoteDaemon], question: Callable[[RemoteDaemon], T]) -> Survey[T]:
    """For a question about stored records, which a node whose store is down may have lost."""

    def with_status(daemon: RemoteDaemon) -> tuple[T, NodeStatus]:
        return question(daemon), daemon.status()

    found = survey(daemons, with_status, lambda value: value[1].host.name)
    warnings = [
        f"{each.node}: {STORE_DOWN}" if found.is_of_several else STORE_DOWN
        for each in found.answers
        if not each.value[1].store_up
    ]
    return Survey(
        [Answer(each.node, each.url, each.value[0]) for each in found.answers], found.unanswered, warnings
    )


def all_records(found: Survey[list[Record]]) -> list[Answer[Record]]:
    """Each once, even if two URLs lead to one daemon."""
    by_id = {
        record.id: Answer(each.node, each.url, record) for each in found.answers for record in each.value
    }
    return list(by_id.values())


def node_data(answer: Answer[Any]) -> dict[str, Any]:
    """Its record as the API gives it, and the node's name."""
    return {"node": answer.node} | as_data(answer.value)


def print_json(data: object) -> None:
    click.echo(json.dumps(data))
