"""A file or a directory tree as a stream, as the protocol describes it.

A stream from a sandbox is not trusted. A record holds one name and never a path, and each directory
is opened from its parent without following links, so nothing is written outside the destination.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from typing import IO, Any

import msgpack

from ._errors import InvalidRequest, SandboxBroken
from ._keys import unique
from ._wire import MAX_DATA, encode

_MAX_DEPTH = 256
_MAX_PIECE = MAX_DATA - 4
_MAX_RECORD = 1 << 16
_END_OF_FILE = bytes(4)


def name_of(source: bytes) -> bytes:
    """As for `cp`, a source that ends in `/.` stands for its contents."""
    name = os.path.basename(source.rstrip(b"/"))
    return b"." if name in (b"", b"..") else name


def pack_bytes(data: bytes, mode: int | None) -> Iterator[bytes]:
    yield _record("file", b"", mode, time.time_ns())
    for start in range(0, len(data), _MAX_PIECE):
        yield _piece(data[start : start + _MAX_PIECE])
    yield _END_OF_FILE


def pack(path: bytes, name: bytes = b"", depth: int = 0) -> Iterator[bytes]:
    """Follows `path` itself if that is a link, and no link below it."""
    status = os.lstat(path) if depth else os.stat(path)
    if stat.S_ISLNK(status.st_mode):
        yield encode({"symlink": {"name": name, "target": os.readlink(path)}})
    elif stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            yield _record("file", name, status.st_mode & 0o1777, status.st_mtime_ns)
            while data := file.read(_MAX_PIECE):
                yield _piece(data)
        yield _END_OF_FILE
    elif stat.S_ISDIR(status.st_mode):
        if depth >= _MAX_DEPTH:
            raise InvalidRequest(f"{os.fsdecode(path)!r} is nested more than {_MAX_DEPTH} directories deep")
        yield _record("directory", name, status.st_mode & 0o1777, status.st_mtime_ns)
        for child in sorted(os.listdir(path)):
            yield from pack(os.path.join(path, child), child, depth + 1)
        yield encode({"end": {}})
    elif not depth:
        raise InvalidRequest(f"{os.fsdecode(path)!r} is not a regular file or a directory")


def _record(kind: str, name: bytes, mode: int | None, mtime_ns: int) -> bytes:
    seconds, nanoseconds = divmod(mtime_ns, 10**9)
    return encode({kind: {"name": name, "mode": mode, "mtime": seconds, "mtime_ns": nanoseconds}})


def _piece(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def unpack_bytes(stream: IO[bytes]) -> bytes | None:
    """The content of a stream's one file, or None if it is a directory."""
    kind, _ = _read_record(stream)
    return b"".join(_read_content(stream)) if kind == "file" else None


def unpack(stream: IO[bytes], destination: bytes, name: bytes) -> None:
    """Writes to `destination`, or to `name` in it if that is a directory or ends in `/`."""
    if os.path.islink(destination):
        raise InvalidRequest(
            f"{os.fsdecode(destination)!r} is a link, which a sandbox may have made; remove it, or name where it leads"
        )
    kind, fields = _read_record(stream)
    if kind not in ("file", "directory"):
        raise _damaged("it does not start with a file or a directory")
    if not (os.path.isdir(destination) or destination.endswith(b"/")):
        destination, name = os.path.split(os.path.abspath(destination))
    os.makedirs(destination, exist_ok=True)
    with _opened(os.open(destination, os.O_DIRECTORY)) as parent:
        try:
            _write_entry(stream, kind, fields, (parent, name), 0)
        except (KeyError, TypeError, OverflowError) as error:
            raise _damaged(f"a record is malformed ({error!r})") from None


def _write_entry(stream: IO[bytes], kind: str, fields: Any, place: tuple[int, bytes], depth: int) -> None:
    parent, name = place
    if kind == "directory":
        _write_directory(stream, fields, place, depth)
        return
    # What is there is replaced only once the new one is complete.
    partial = f".dsec-{unique()}"
    try:
        if kind == "symlink" and b"\0" not in fields["target"]:
            os.symlink(fields["target"], partial, dir_fd=parent)
        elif kind == "file":
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb") as file:
                for data in _read_content(stream):
                    # A hole that cost the sandbox nothing should cost nothing here.
                    file.write(data) if data.strip(b"\0") else file.seek(len(data), os.SEEK_CUR)
                file.truncate()
                _apply(fields, file.fileno())
        else:
            raise _damaged(f"it has a bad record {kind!r}")
        os.rename(partial, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial, dir_fd=parent)
        raise


def _write_directory(stream: IO[bytes], fields: Any, place: tuple[int, bytes], depth: int) -> None:
    if depth >= _MAX_DEPTH:
        raise _damaged(f"it is nested more than {_MAX_DEPTH} directories deep")
    parent, name = place
    try:
        os.mkdir(name, 0o700, dir_fd=parent)
        is_new = True
    except FileExistsError:
        is_new = False
    with _opened(os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)) as directory:
        while (record := _read_record(stream))[0] != "end":
            child = record[1]["name"]
            if child in (b"", b".", b"..") or b"/" in child or b"\0" in child:
                raise _damaged(f"an entry is named {child!r}")
            _write_entry(stream, *record, (directory, child), depth + 1)
        if is_new:
            _apply(fields, directory)


def _apply(fields: Any, descriptor: int) -> None:
    mtime = fields["mtime"] * 10**9 + fields["mtime_ns"]
    os.fchmod(descriptor, fields["mode"] & 0o1777)
    os.utime(descriptor, ns=(mtime, mtime))


def _read_record(stream: IO[bytes]) -> tuple[str, Any]:
    try:
        ((kind, fields),) = msgpack.unpackb(_read_piece(stream, _MAX_RECORD)).items()
    except (ValueError, AttributeError, msgpack.UnpackException) as error:
        raise _damaged(f"a record is malformed ({error!r})") from None
    return kind, fields


def _read_content(stream: IO[bytes]) -> Iterator[bytes]:
    while data := _read_piece(stream, _MAX_PIECE):
        yield data


def _read_piece(stream: IO[bytes], most: int) -> bytes:
    prefix = stream.read(4)
    length = int.from_bytes(prefix, "big")
    data = stream.read(min(length, most))
    if len(prefix) < 4 or len(data) < length:
        raise _damaged("it is cut short, or a piece is too long")
    return data


@contextlib.contextmanager
def _opened(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _damaged(how: str) -> SandboxBroken:
    return SandboxBroken(f"the sandbox sent a tree that cannot be unpacked: {how}", "unknown")
