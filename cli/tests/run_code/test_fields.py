"""What each field of a request does, and what each of a reply says."""

import base64
import json

import pytest
import requests
from gateway import PATIENCE, URL, Sleeper, eventually, run


def test_a_whole_reply():
    reply = run("import sys\nprint(input()[::-1])\nprint('note', file=sys.stderr)", stdin="añb")
    assert isinstance(reply["run_result"].pop("execution_time"), float)
    assert reply == {
        "status": "Success",
        "message": "",
        "compile_result": None,
        "run_result": {"status": "Finished", "return_code": 0, "stdout": "bña\n", "stderr": "note\n"},
        "executor_pod_name": None,
        "files": {},
    }


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(["stdin", "compile_timeout", "run_timeout", "memory_limit_MB", "files", "fetch_files"]),
        {"memory_limit_MB": -1, "compile_timeout": 0, "run_timeout": 9.5},
        {"a_field_of_a_later_version": [{}]},
    ],
)
def test_defaults(fields):
    assert run("cat; echo ok", "bash", **fields)["run_result"]["stdout"] == "ok\n"


@pytest.mark.parametrize(
    ("code", "status", "return_code"),
    [
        ("raise SystemExit(3)", "Finished", 3),
        ("import os\nos.abort()", "Finished", -6),
        ("import time\ntime.sleep(999)", "TimeLimitExceeded", None),
    ],
)
def test_a_failure_keeps_its_output(code, status, return_code):
    reply = run(f"print('so far', flush=True)\n{code}", run_timeout=2)
    result = reply["run_result"]
    assert reply["status"] == "Failed"
    assert (result["status"], result["return_code"], result["stdout"]) == (status, return_code, "so far\n")


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("hog = b'x' * (1 << 30)", "memory limit of 256M"),
        ("while True: print('x' * 9999)", "output limit of 4M"),
        ("open('out', 'w').write('x' * (13 << 20))", "output limit of 12M for fetch_files"),
        ("import os\nwhile True: os.fork()", "process limit of 64"),
    ],
)
def test_a_limit_is_the_programs_failure_and_is_named(code, limit):
    reply = run(code, memory_limit_MB=256, fetch_files=["out"])
    result = reply["run_result"]
    assert (reply["status"], result["status"], result["return_code"]) == ("Failed", "Finished", -9)
    assert limit in reply["message"] and limit in result["stderr"]


def test_a_compiled_language():
    good, bad = run("echo ok", "checked_bash"), run("if", "checked_bash")
    assert (good["status"], good["compile_result"]["return_code"]) == ("Success", 0)
    assert good["run_result"]["stdout"] == "ok\n"
    assert (bad["status"], bad["compile_result"]["return_code"], bad["run_result"]) == ("Failed", 2, None)
    assert "syntax error" in bad["compile_result"]["stderr"]


def test_output_that_is_not_text():
    assert run(r"printf 'a\377\0b'", "bash")["run_result"]["stdout"] == "a\ufffd\0b"


def test_files_go_in_and_come_out():
    content = bytes(range(256)) * 4096
    files = {"data/in.bin": base64.encodebytes(content).decode(), "unpadded": "YQ", "skipped": None}
    code = "test ! -e skipped && cat data/in.bin unpadded >out.bin"
    reply = run(code, "bash", files=files, fetch_files=["out.bin", "never-written"])
    assert reply["files"] == {"out.bin": base64.b64encode(content + b"a").decode()}


def test_one_connection_carries_plain_chunked_and_refused_requests():
    body = json.dumps({"code": "print(1)", "language": "python"}).encode()
    with requests.Session() as session:
        bodies = [body, b"{", iter([body[:9], body[9:]])]
        assert [session.post(URL, data=it, timeout=PATIENCE).status_code for it in bodies] == [200, 400, 200]


def test_hanging_up_ends_the_call():
    sleeper = Sleeper()
    sleeper.connection.close()
    eventually(lambda: not sleeper.is_running())
