"""Sends large answers in pieces, so that no reader holds the loop or makes the daemon buffer much."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter
from starlette.responses import Response, StreamingResponse

JSON = "application/json"

_CHUNK_BYTES = 64 * 1024
_SLICE_BYTES = 512 * 1024
_TURN_SECONDS = 0.005


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _encoded(record: Any) -> bytes:
    """What is not known is left out. Bytes are JSON already."""
    if isinstance(record, bytes):
        return record
    return _adapter(record.__class__).dump_json(record, exclude_none=True)


class JsonWriter:
    """All readers together get one short turn for each pass of the loop, however many they are.

    It takes functions, because finding the records can cost as much as encoding them.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    def record(self, find: Callable[[], object]) -> Response:
        def pieces() -> Iterator[bytes]:
            text = _encoded(find())
            yield from (text[start : start + _CHUNK_BYTES] for start in range(0, len(text), _CHUNK_BYTES))
            yield b"\n"

        return StreamingResponse(self._in_turns(pieces()), media_type=JSON)

    def array(self, find: Callable[[], Iterable[object]]) -> Response:
        def pieces() -> Iterator[bytes]:
            yield b"["
            for position, record in enumerate(find()):
                yield (b"," if position else b"") + _encoded(record)
            yield b"]\n"

        return StreamingResponse(self._in_turns(pieces()), media_type=JSON)

    async def _in_turns(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        while True:
            async with self._turn:
                began, chunk = time.monotonic(), bytearray()
                for piece in pieces:
                    chunk += piece
                    if len(chunk) >= _CHUNK_BYTES or time.monotonic() - began > _TURN_SECONDS:
                        break
                # A step that could not be split is followed by a pause of the same length.
                took = time.monotonic() - began
                await asyncio.sleep(took if took > 2 * _TURN_SECONDS else 0)
            if not chunk:
                return
            yield bytes(chunk)


def in_slices(body: bytes, headers: Mapping[str, str]) -> Response:
    """A body that readers share. Written whole, it would be copied for each of them."""
    if len(body) <= _SLICE_BYTES:
        return Response(body, headers=headers)

    async def slices() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _SLICE_BYTES):
            yield body[start : start + _SLICE_BYTES]
            await asyncio.sleep(0)

    return StreamingResponse(slices(), headers={**headers, "Content-Length": str(len(body))})
