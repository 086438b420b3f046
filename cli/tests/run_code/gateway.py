"""The daemon under test, as an HTTP client sees it."""

import contextlib
import http.client
import json
import os
import random
import socket
import time
from pathlib import Path

import requests

HOST, PORT = os.environ["DSEC_TEST_HTTP"].split(":")
URL = f"http://{HOST}:{PORT}/run_code"
MAX_BODY = 40 << 20

# Only turns a hang into a failure.
PATIENCE = 120


def post(code="", language="python", **fields):
    return requests.post(URL, json={"code": code, "language": language, **fields}, timeout=PATIENCE)


def run(code, language="python", **fields):
    response = post(code, language, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def assert_refused(response, status, *phrases):
    reply = response.json()
    assert (response.status_code, reply["status"], reply["run_result"]) == (status, "SandboxError", None), reply
    for phrase in phrases:
        assert phrase in reply["message"]


def send(data):
    connection = socket.create_connection((HOST, int(PORT)), timeout=PATIENCE)
    connection.sendall(data)
    return connection


def head(length, extra=""):
    return f"POST /run_code HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {length}\r\n{extra}\r\n".encode()


def start(code, language="python", **fields):
    """A connection on which a request has been sent."""
    body = json.dumps({"code": code, "language": language, **fields}).encode()
    return send(head(len(body)) + body)


def receive(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Sleeper:
    """A call that runs until it is stopped. It is in a container, so the host sees its process."""

    def __init__(self):
        self.seconds = random.randrange(10**8, 10**9)
        self.connection = start(f"exec sleep {self.seconds}", "bash", run_timeout=3600)
        eventually(self.is_running)

    def is_running(self):
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (path / "cmdline").read_text(errors="replace") == f"sleep\0{self.seconds}\0":
                    return True
        return False
