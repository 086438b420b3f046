"""A real daemon in a home of its own. `./dev test python` provides the variables."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import dsec

DSEC = Path(os.environ["DSEC_BIN_DIR"], "dsec")
KIND = os.environ.get("DSEC_TEST_KIND", "container")

# Only turns a hang into a failure.
PATIENCE = 180


class Daemon:
    def __init__(self, settings=""):
        self.home = Path(tempfile.mkdtemp(prefix="dsec-test-"))
        self.host = f"unix:{self.home}/dsecd.sock"
        self.env = os.environ | {"DSEC_HOME": str(self.home), "DSEC_HOST": self.host, "DSEC_REGISTRY": ""}
        subprocess.run(["cp", "-r", os.environ["DSEC_TEST_STORE"], self.home / "store"], check=True)
        (self.home / "dsecd.toml").write_text(f'default_kind = "{KIND}"\n{settings}')
        self.start()

    def start(self):
        """Returns once it listens."""
        self.process = subprocess.Popen([DSEC, "daemon", "--detached"], env=self.env, stdout=subprocess.PIPE)
        with self.process.stdout as report:
            assert report.read().strip() == b"null"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is not None:
            self.start()
        subprocess.run([DSEC, "shutdown", "--destroy"], env=self.env, check=True, timeout=PATIENCE)
        self.process.wait()
        shutil.rmtree(self.home)


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="session")
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with dsec.Client(daemon.host) as client:
        yield client


@pytest.fixture
def job(client, request):
    job = client.job(request.node.name[:100])
    yield job
    job.remove()


@pytest.fixture
def box(client, job):
    return client.create(image="debian", job=job.name)
