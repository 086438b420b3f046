"""Keys for a handle's calls. They count positions, so `pytest` twice runs twice."""

from __future__ import annotations

import os
import threading
from typing import Any

from ._wire import Message


def unique() -> str:
    return os.urandom(8).hex()


def keyed(request: Message, key: Message | None = None) -> Message:
    """Without a key of its own, it gets one that only serves to try it again after a restart."""
    return {"keyed": {"key": key or {"name": f"#{unique()}"}, "request": request}}


class Steps:
    """One sequence of calls. A program that goes through it again gets the same keys.

    Two processes that counted in one sequence would take each other's calls for their own. So a copy
    in another process starts a new one, unless its user has named it.
    """

    def __init__(self, name: str, rollbacks: int, is_chosen: bool = False, position: int = 0) -> None:
        self.rollbacks = rollbacks
        self._name = name
        self._is_chosen = is_chosen
        self._position = position
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_chosen:
            return Steps, (self._name, self.rollbacks, True, self._position)
        return fresh, (self.rollbacks,)

    def next_name(self) -> str:
        if self._pid != os.getpid():
            self._pid, self._lock = os.getpid(), threading.Lock()
            self._name = self._name if self._is_chosen else unique()
        with self._lock:
            self._position += 1
            return f"{self._name}#{self._position}"

    def key(self, name: str | None, content: str | None = None) -> Message:
        """`name`, or else the next position."""
        return {"name": self.next_name() if name is None else name, "rollbacks": self.rollbacks, "input": content}


def fresh(rollbacks: int) -> Steps:
    return Steps(unique(), rollbacks)
