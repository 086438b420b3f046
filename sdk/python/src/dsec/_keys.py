"""Keys for a handle's calls. They count positions, so `pytest` twice runs twice."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterator
from typing import Any, Literal

from ._errors import PlatformError, Unreachable
from ._wire import Message


def unique() -> str:
    return os.urandom(8).hex()


def keyed(request: Message, key: Message | None = None) -> Message:
    """Without a key of its own, it gets one that only serves to try it again after a restart."""
    return {"keyed": {"key": key or {"name": f"#{unique()}"}, "request": request}}


Copies = Literal["start anew", "branch off", "go on"]
"""What a sequence's copy in another process does. Two that shared one would take each other's calls for their own."""


class Steps:
    """One sequence of calls. A program that goes through it again gets the same keys."""

    def __init__(self, name: str, rollbacks: int, copies: Copies = "start anew", position: int = 0) -> None:
        self.rollbacks = rollbacks
        self._name = name
        self._copies = copies
        self._position = position
        self._pickles = 0
        self._unsettled: tuple[object, str] | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._own():
            if self._copies == "go on":
                return Steps, (self._name, self.rollbacks, self._copies, self._position)
            if self._copies == "start anew":
                return fresh, (self.rollbacks,)
            self._pickles += 1
            return Steps, (self._branch(self._pickles), self.rollbacks, self._copies)

    def next_name(self) -> str:
        with self._own():
            self._position, self._pickles, self._unsettled = self._position + 1, 0, None
            return f"{self._name}#{self._position}"

    @contextlib.contextmanager
    def step(self, request: Message, name: str | None, content: str | None) -> Iterator[Message]:
        """`request` under the key `name`, or else under its position.

        If it fails with no result in the journal, the same call right after has the same position.
        """
        identity = None
        if name is None:
            with self._own():
                identity, last = (_essence(request), content), self._unsettled
                name = last[1] if last is not None and last[0] == identity else self.next_name()
                self._unsettled = None
        try:
            yield keyed(request, {"name": name, "rollbacks": self.rollbacks, "input": content})
        except PlatformError as error:
            if identity is not None and (isinstance(error, Unreachable) or error.progress == "not_started"):
                self._unsettled = identity, name
            raise

    def _own(self) -> contextlib.AbstractContextManager[object]:
        if self._pid != os.getpid():
            self._pid, self._lock = os.getpid(), threading.RLock()
            if self._copies != "go on":
                self._name = unique() if self._copies == "start anew" else self._branch(0)
        return self._lock

    def _branch(self, number: int) -> str:
        return hashlib.sha256(f"{self._name}#{self._position}.{number}".encode()).hexdigest()[:16]


def _essence(request: Message) -> Message:
    """A copy that does not follow how far the call has come."""
    return {call: dict(fields) for call, fields in request.items()}


def fresh(rollbacks: int) -> Steps:
    return Steps(unique(), rollbacks)


def first(sandbox: str, is_keyed: bool) -> Steps:
    """Those of the handle that a sandbox is made with. Only a keyed one can be run again."""
    return Steps(sandbox, 0, "branch off" if is_keyed else "start anew")
