"""A command as the protocol has it, and the collecting of its output."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from ._session import Stream
from ._types import Chunk, Chunks, Result, result
from ._units import Duration, Size, to_bytes, to_milliseconds
from ._wire import Message

Program = str | Sequence[str | bytes | os.PathLike[str]]
"""A list is argv. A string runs under `bash -c`, else `sh -c`."""

OnOutput = Callable[[Chunk], object]


def context(env: Mapping[str, str] | None, user: str | None, workdir: str | None) -> Message:
    return {"env": dict(env or {}), "user": user, "workdir": workdir}


def build(program: Program, timeout: Duration | None, max_output: Size | None, others: Message) -> Message:
    return others | {
        "program": {"script": program} if isinstance(program, str) else {"argv": [os.fsencode(it) for it in program]},
        "timeout_ms": None if timeout is None else to_milliseconds(timeout),
        "max_output": None if max_output is None else to_bytes(max_output),
    }


async def collect(stream: Stream, on_output: OnOutput | None = None) -> Result:
    pieces: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
    chunks = Chunks()

    def take(name: str, data: bytes) -> None:
        pieces[name].append(data)
        if on_output is not None:
            on_output(chunks.make(name, data))

    await stream.drain(take)
    return result(stream.response, b"".join(pieces["stdout"]), b"".join(pieces["stderr"]))
