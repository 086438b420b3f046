"""A daemon."""

from __future__ import annotations

import builtins
import os
from typing import TYPE_CHECKING, ClassVar

from . import _job, _sandbox, _types
from ._command import OnOutput, Program
from ._errors import InvalidRequest
from ._job import AsyncJob
from ._keys import first, fresh, keyed
from ._link import Link, LoopLink, resolve
from ._sandbox import AsyncSandbox, Path
from ._session import Session
from ._spec import CreateOptions, spec
from ._types import Entry, HostInfo, ImageInfo, JobInfo, Replay, Result, Snapshot
from ._units import Duration, Size, to_milliseconds
from ._wire import Message

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MAX_CREATES = 32_000


class AsyncClient:
    """One connection to a daemon, for any number of sandboxes and calls at once.

    `host` is "unix:PATH" or "vsock:CID:PORT". The default is `DSEC_HOST`, else the socket in
    `DSEC_HOME`. If the daemon goes away, calls wait for another for up to `reconnect_for`, and then go
    on where they were. No daemon is ever started.
    """

    _LINK: ClassVar[type[Link]] = LoopLink

    def __init__(self, host: str | None = None, *, reconnect_for: Duration = 60) -> None:
        self._session = Session(self._LINK, resolve(host), to_milliseconds(reconnect_for) / 1000)

    def __repr__(self) -> str:
        return f"<client of {self._session.host}>"

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. Sandboxes and their commands go on."""
        self._session.close()

    async def create(self, *, key: str | None = None, **options: Unpack[CreateOptions]) -> AsyncSandbox:
        """A new sandbox, or the one that was made under `key` in this job.

        With that one, the same calls in the same order give their recorded results. So a rollout that
        was cut off can simply be run again from the top.
        """
        return self._own(await self._session.call(_create(spec(options), key)), key)

    async def create_many(
        self, count: int, *, key: str | None = None, **options: Unpack[CreateOptions]
    ) -> builtins.list[AsyncSandbox]:
        """`count` sandboxes, or none. With `key`, those that were made stay, for the next try to find."""
        if not 0 <= count <= _MAX_CREATES:
            raise InvalidRequest(f"cannot make {count} sandboxes at once; ask for up to {_MAX_CREATES}")
        wanted = spec(options)
        made, failure = await self._session.call_all(
            _create(wanted, None if key is None else f"{key}/{index}") for index in range(count)
        )
        if failure is None:
            return [self._own(it, key) for it in made]
        if key is None:
            await self._session.call_all(keyed({"remove": {"id": it["id"]}}) for it in made)
        raise failure

    async def run(
        self,
        command: Program,
        *,
        stdin: bytes | str | None = None,
        timeout: Duration | None = None,
        login: bool = False,
        max_output: Size | None = None,
        on_output: OnOutput | None = None,
        **options: Unpack[CreateOptions],
    ) -> Result:
        """Runs a command in a sandbox of its own, which goes with the connection if not before."""
        box = self._own(await self._session.call(_create(spec(options) | {"ephemeral": True}, None)), None)
        async with box:
            return await box.exec(
                command, stdin=stdin, timeout=timeout, login=login, max_output=max_output, on_output=on_output
            )

    async def get(self, id: str, *, from_start: bool = False) -> AsyncSandbox:
        """A sandbox by its id. Its calls are new ones, unless it counts `from_start` as its first handle did."""
        described = await self._session.call({"inspect": {"id": id}})
        steps = first(id, is_keyed=True) if from_start else fresh(described["rollbacks"])
        return AsyncSandbox(self._session, described, steps, from_start)

    async def list(self, *, job: str | None = None) -> builtins.list[AsyncSandbox]:
        """All sandboxes, or those of `job`, oldest first."""
        return await _job.sandboxes(self._session, job)

    async def log(self, id: str, *, data: bool = True) -> builtins.list[Entry]:
        """As `Sandbox.log`, by id, and so also for a sandbox that was removed."""
        return await _sandbox.log(self._session, id, data)

    async def replay(self, id: str, *, keep: bool = False) -> Replay:
        """As `Sandbox.replay`, by id."""
        return await _sandbox.replay(self._session, id, keep)

    def job(self, name: str) -> AsyncJob:
        return AsyncJob(self._session, name)

    async def jobs(self) -> builtins.list[JobInfo]:
        return [_types.job_info(it) for it in await self._session.call({"list_jobs": {}})]

    async def snapshots(self) -> builtins.list[Snapshot]:
        """All snapshots, oldest first."""
        return [_types.snapshot(it) for it in await self._session.call({"list_snapshots": {}})]

    async def remove_snapshot(self, snapshot: Snapshot | str) -> None:
        """Removes it, if it is still there. What was made from it goes on."""
        await self._session.call(keyed({"remove_snapshot": {"snapshot": _types.snapshot_id(snapshot)}}))

    async def import_image(self, source: Path, name: str) -> ImageInfo:
        """Imports a root directory or tar, an OCI layout or a `docker save` archive on the daemon's host."""
        request = {"import_image": {"source": os.path.abspath(os.fsencode(source)), "name": name}}
        return _types.image_info(await self._session.call(request))

    async def images(self) -> builtins.list[ImageInfo]:
        return [_types.image_info(it) for it in await self._session.call({"list_images": {}})]

    async def remove_image(self, name: str) -> None:
        """Removes it, if it is still there. Sandboxes that run it go on."""
        await self._session.call(keyed({"remove_image": {"name": name}}))

    async def host(self) -> HostInfo:
        return _types.host_info(await self._session.call({"host": {}}))

    async def shutdown(self, *, destroy: bool = False) -> None:
        """Stops the daemon. Sandboxes go on unless `destroy` is set."""
        await self._session.call({"shutdown": {"destroy": destroy}})

    def _own(self, described: Message, key: str | None) -> AsyncSandbox:
        return AsyncSandbox(self._session, described, first(described["id"], key is not None), is_keyed=key is not None)


def _create(wanted: Message, key: str | None) -> Message:
    return keyed({"create": wanted}, None if key is None else {"name": key})
