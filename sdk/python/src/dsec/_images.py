"""What the calls that make and move images have in common."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from . import _types
from ._session import Session
from ._types import Chunks, Report
from ._wire import Message

OnReport = Callable[[Report], object]


async def follow(session: Session, request: Message, on_report: OnReport | None) -> Any:
    """Makes a call that sends reports. After a daemon's restart they begin again."""
    chunks = Chunks()

    def take(item: Message) -> None:
        if on_report is not None:
            on_report(_types.report(item, chunks))

    return await session.follow(request, take)


def absolute(path: str | bytes | os.PathLike[str]) -> bytes:
    """The daemon has another directory."""
    return os.path.abspath(os.fsencode(path))


def listed(items: str | Sequence[str]) -> list[str]:
    """A string is one item, not one for each character."""
    return [items] if isinstance(items, str) else list(items)


def docker_config(session: Session) -> bytes | None:
    """This user's Docker credentials, if there are any and the daemon can read them."""
    file = os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    return absolute(file) if session.host.startswith("unix:") and os.path.isfile(file) else None
