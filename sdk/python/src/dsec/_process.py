"""Commands that run in the background, and shell sessions."""

from __future__ import annotations

import hashlib
import signal
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from typing import Any

from . import _command
from ._command import OnOutput, Program
from ._keys import Steps
from ._session import Session, Stream
from ._types import Chunk, Chunks, Result
from ._units import MOST, Duration, Size
from ._wire import MAX_DATA, Message


class Handle:
    """What the handles of one sandbox have in common. All of them can be pickled."""

    def __init__(self, session: Session, sandbox: str, steps: Steps) -> None:
        self._session = session
        self._sandbox = sandbox
        self._steps = steps

    def _step(
        self, call: str, fields: Message, key: str | None, content: str | None = None
    ) -> AbstractContextManager[Message]:
        fields["id"] = self._sandbox
        return self._steps.step({call: fields}, key, content)

    async def _call(self, call: str, fields: Message, key: str | None) -> Any:
        with self._step(call, fields, key) as request:
            return await self._session.call(request)

    async def _exec(self, command: Message, stdin: bytes | None, key: str | None, on_output: OnOutput | None) -> Result:
        fields = {"command": command | {"stdin": stdin is not None}, "output_from": 0}
        with self._step("exec", fields, key, None if stdin is None else hashlib.sha256(stdin).hexdigest()) as request:
            stream = Stream(self._session, request, None if stdin is None else lambda: [stdin], fields)
            return await _command.collect(stream, on_output)

    async def _start(self, command: Message, key: str | None) -> AsyncProcess:
        with self._step("start", {"command": command}, key) as request:
            started = await self._session.call(request)
        return AsyncProcess(self, started["number"], {"key": request["keyed"]["key"]})


class AsyncProcess(Handle):
    """A command that runs whether or not anybody listens. Iterating gives its output as it comes."""

    def __init__(self, owner: Handle, number: int, reference: Message, read: int = 0) -> None:
        super().__init__(owner._session, owner._sandbox, owner._steps)
        self.number = number
        """Its number in the journal, by which `attach` finds it."""
        self._fields = {"id": self._sandbox, "call": reference}
        self._reading = self._fields | {"output_from": read}
        self._chunks = Chunks()

    def __repr__(self) -> str:
        return f"<process {self.number} of sandbox {self._sandbox}>"

    async def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        """Goes on from where the last loop over this handle stopped."""
        stream = self._listen()
        try:
            while chunk := await self._next_chunk(stream):
                yield chunk
        finally:
            stream.leave()

    async def wait(self, *, output: bool = True) -> Result:
        """Waits for its end. The result has all its output, unless that is not wanted."""
        fields = self._fields | {"output_from": 0 if output else MOST}
        return await _command.collect(Stream(self._session, {"attach": fields}, None, fields))

    async def is_running(self) -> bool:
        return any(it["number"] == self.number for it in await running(self))

    async def write(self, data: bytes | str) -> None:
        """Adds to its input, as fast as it reads. It must have been started with `stdin`."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), MAX_DATA):
            await self._feed(data[start : start + MAX_DATA], close=False)

    async def close_stdin(self) -> None:
        await self._feed(b"", close=True)

    async def signal(self, number: int, *, key: str | None = None) -> None:
        """Signals its process group.

        If it then ends after SIGHUP, SIGINT, SIGQUIT or SIGTERM, so does all that it started.
        """
        await self._control({"signal": int(number)}, key)

    async def kill(self, *, key: str | None = None) -> None:
        """Kills it and all that it started."""
        await self.signal(signal.SIGKILL, key=key)

    async def resize(self, rows: int, columns: int, *, key: str | None = None) -> None:
        await self._control({"resize": {"rows": rows, "columns": columns}}, key)

    def _listen(self) -> Stream:
        return Stream(self._session, {"attach": self._reading}, None, self._reading)

    async def _next_chunk(self, stream: Stream) -> Chunk | None:
        piece = await stream.next()
        return piece and self._chunks.make(*piece)

    async def _feed(self, data: bytes, close: bool) -> None:
        await self._call("feed", self._fields | {"bytes": data, "close": close}, None)

    async def _control(self, control: Message, key: str | None) -> None:
        await self._call("control", self._fields | {"control": control}, key)


async def running(handle: Handle) -> list[Message]:
    """The journal's entries for the commands that are running."""
    entries, _ = await handle._session.items({"log": {"id": handle._sandbox, "running": True}})
    return [it for it in entries if it["request"].keys() & {"exec", "start"}]


class AsyncShell(Handle):
    """A shell that keeps its directory, variables and functions from one command to the next.

    If a command ends the shell, its result says so, and the next one starts a new shell.
    """

    def __init__(self, owner: Handle, name: str, settings: Message) -> None:
        super().__init__(owner._session, owner._sandbox, owner._steps)
        self.name = name
        self._settings = settings | {"session": name}

    def __repr__(self) -> str:
        return f"<shell {self.name!r} of sandbox {self._sandbox}>"

    async def __aenter__(self) -> AsyncShell:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A rollout that was cut off needs its shell when it goes on.
        if kind is None:
            await self.close()

    async def exec(
        self,
        command: Program,
        *,
        timeout: Duration | None = None,
        max_output: Size | None = None,
        on_output: OnOutput | None = None,
        key: str | None = None,
    ) -> Result:
        """Runs a command. A timeout ends it and what it started, and keeps the shell."""
        return await self._exec(_command.build(command, timeout, max_output, self._settings), None, key, on_output)

    async def start(
        self,
        command: Program,
        *,
        timeout: Duration | None = None,
        max_output: Size | None = None,
        key: str | None = None,
    ) -> AsyncProcess:
        """Starts a command, for which the shell's later ones wait."""
        return await self._start(_command.build(command, timeout, max_output, self._settings), key)

    async def close(self) -> None:
        """Ends the shell. What it has left in the background lives on."""
        await self.exec("exit 0")
