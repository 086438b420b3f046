"""The sandbox to create."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from . import _command
from ._errors import InvalidRequest
from ._types import Kind, Snapshot, snapshot_id
from ._units import Duration, Size, to_bytes, to_milliseconds
from ._wire import Message


class CreateOptions(TypedDict, total=False):
    """As the options of `dsec create`. None is the same as leaving one out."""

    kind: Kind | None
    """The default is the daemon's `default_kind`, else "microvm". It is never swapped for another."""
    image: str | None
    snapshot: Snapshot | str | None
    """What to go on from, in place of an image and limits."""
    memory: Size | None
    cpus: int | None
    disk: Size | None
    processes: int | None
    env: Mapping[str, str] | None
    user: str | None
    workdir: str | None
    job: str | None
    idle_timeout: Duration | None
    """The default is the daemon's, and 0 is never."""
    max_life: Duration | None


def spec(options: CreateOptions) -> Message:
    for unknown in options.keys() - CreateOptions.__annotations__.keys():
        raise TypeError(f"unknown option {unknown!r}; there are {', '.join(CreateOptions.__annotations__)}")
    memory, disk, snapshot = options.get("memory"), options.get("disk"), options.get("snapshot")
    idle_timeout, max_life = options.get("idle_timeout"), options.get("max_life")
    limits = {
        "memory": None if memory is None else to_bytes(memory),
        "cpus": options.get("cpus"),
        "disk": None if disk is None else to_bytes(disk),
        "processes": options.get("processes"),
    }
    limits = {name: value for name, value in limits.items() if value is not None}
    if snapshot is not None and limits:
        raise InvalidRequest(f"a sandbox has the limits of its snapshot; leave out {', '.join(limits)}")
    return _command.context(options.get("env"), options.get("user"), options.get("workdir")) | {
        "kind": options.get("kind"),
        "image": options.get("image"),
        "from": None if snapshot is None else snapshot_id(snapshot),
        "limits": limits,
        "job": options.get("job"),
        "idle_timeout_ms": None if idle_timeout is None else to_milliseconds(idle_timeout),
        "max_life_ms": None if max_life is None else to_milliseconds(max_life),
    }
