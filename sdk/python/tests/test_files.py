import io
import os
import subprocess

import pytest

import dsec
from dsec import _tree
from dsec._wire import encode


def test_a_file_is_written_and_read_and_keeps_its_mode(box):
    data = os.urandom(300_000)
    box.write("/new/dir/f", data, mode=0o750)
    assert box.read("/new/dir/f") == data
    box.write("/new/dir/f", "")
    box.write("/new/dir/g", "é")
    assert box.exec("stat -c '%a %s' /new/dir/*").stdout == "750 0\n644 2\n"
    for kind, call in [
        (dsec.NotFound, lambda: box.read("/missing")),
        (dsec.InvalidRequest, lambda: box.read("/new")),
        (dsec.InvalidRequest, lambda: box.write("/new", "x")),
    ]:
        with pytest.raises(kind):
            call()


def test_a_tree_goes_in_and_comes_out_the_same(box, tmp_path):
    tree = tmp_path / "tree"
    (tree / "empty").mkdir(parents=True)
    (tree / os.fsdecode(b"odd \xff\n$name")).write_bytes(os.urandom(200_000) + bytes(200_000))
    (tree / "link").symlink_to("/nowhere")
    (tree / "empty").chmod(0o700)
    box.upload(tree, "/app/")
    box.download("/app/tree", tmp_path / "copy")

    listing = "find . -printf '%p %y %m %l\n' | sort; find . -type f -printf '%T@ ' -exec md5sum {} ';'"
    listings = [subprocess.check_output(listing, shell=True, cwd=it) for it in (tree, tmp_path / "copy")]
    assert listings[0] == listings[1]
    with pytest.raises(FileNotFoundError):
        box.upload(tmp_path / "missing", "/app")


def test_nothing_that_a_sandbox_sends_lands_outside_the_destination(tmp_path):
    def record(kind, name):
        return encode({kind: {"name": name, "mode": 0o755, "mtime": 0, "mtime_ns": 0}})

    outside = tmp_path / "outside"
    outside.mkdir()
    link = encode({"symlink": {"name": b"way", "target": bytes(outside)}})
    for entries in [
        record("file", b"../outside/f") + bytes(4),
        record("directory", b"..") + record("directory", b"outside") + record("file", b"f") + bytes(4),
        link + record("directory", b"way") + record("file", b"f") + bytes(4),
        record("file", b"cut") + b"\0\0\0\x09abc",
        record("directory", b"d") * 300,
        encode({"file": 7}),
    ]:
        with pytest.raises((dsec.SandboxBroken, NotADirectoryError)):
            _tree.unpack(io.BytesIO(record("directory", b"") + entries), bytes(tmp_path / "copy"), b"copy")
    assert os.listdir(outside) == [] and not list(tmp_path.glob("**/.dsec-*"))
