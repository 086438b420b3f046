"""verl's own reward client, unchanged."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gateway import MAX_BODY, URL, eventually, head, send

# As a package of its own, since verl's __init__ imports torch.
sys.path.append(str(Path(sys.prefix, "verl/verl/utils/reward_score")))
from sandbox_fusion import compute_score
from sandbox_fusion.utils import check_correctness

CRASHED, TIMED_OUT = -2, -3
SUMS = {"inputs": ["1 2\n", "20 22\n", "0 0\n"], "outputs": ["3\n", "42\n", "0\n"]}
RIGHT = "print(sum(map(int, input().split())))"
WRONG = "a, b = map(int, input().split())\nprint(a * b)"


def score(code, cases, semaphore=None):
    return compute_score(URL, semaphore, 1024, f"Here it is:\n```python\n{code}\n```", cases, continuous=True)


@pytest.mark.parametrize(
    ("code", "verdicts"),
    [
        (RIGHT, [True] * 3),
        (WRONG, [False, False, True]),
        ("raise ValueError", [CRASHED] * 3),
        ("def broken(:", [CRASHED] * 3),
        ("print('\ud83d')", [CRASHED] * 3),
        (f"{RIGHT}\nraise SystemExit(1)", [CRASHED] * 3),
        ("import os\nos.abort()", [CRASHED] * 3),
        ("hog = b'x' * (1 << 30)", [CRASHED] * 3),
        ("while True: print('x' * 9999)", [CRASHED] * 3),
    ],
    ids=["right", "wrong", "raises", "bad syntax", "half a surrogate pair", "exits", "aborts", "hog", "flood"],
)
def test_verdicts(code, verdicts):
    results, details = check_correctness(URL, SUMS, code, memory_limit_mb=128)
    assert results == verdicts, [it["api_request_error"] or it["stderr"] for it in details]


@pytest.mark.parametrize("code", ["while True: pass", "import time\ntime.sleep(999)"])
def test_a_timeout(code):
    results, details = check_correctness(URL, {"inputs": [""], "outputs": [""]}, code, timeout=1)
    assert (results, details[0]["exit_code"]) == ([TIMED_OUT], None)


@pytest.mark.parametrize(
    ("code", "reward"),
    [
        ("def smallest(xs: List[int], n): return nsmallest(n, xs)", 1),
        ("class Solution:\n    def smallest(self, xs, n): return sorted(xs)[:n]", 1),
        ("def smallest(xs, n): return xs[:n]", 0.5),
        ("def largest(xs, n): pass", 0),
    ],
)
def test_a_function_by_name(code, reward):
    cases = {"fn_name": "smallest", "inputs": ["[3, 1, 2]\n2", "[5]\n1"], "outputs": ["[1, 2]", "[5]"]}
    got, details = score(code, cases)
    assert (got, [it["stderr"] for it in details if it["exit_code"] != 0]) == (reward, [])


def test_assertions_as_cases():
    assert score("def double(x): return x + 2", {"assert_case": [f"assert double({n}) == 4" for n in (2, 3)]})[0] == 0.5


def test_no_input_and_no_memory_limit():
    cases = {"inputs": [None], "outputs": ["''"]}
    assert check_correctness(URL, cases, "import sys\nprint(repr(sys.stdin.read()))", memory_limit_mb=None)[0] == [True]


def test_many_at_once_each_get_their_own_reward():
    # As many as verl lets one of its workers send.
    semaphore = threading.Semaphore(64)

    def reward(number):
        cases = {"inputs": [str(n) for n in range(8)], "outputs": [str(n + number) for n in range(8)]}
        return score(f"n = int(input())\nassert n >= {number % 8}\nprint(n + {number})", cases, semaphore)[0]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(reward, range(48))) == [1 - number % 8 / 8 for number in range(48)]


def test_a_request_that_is_shed_is_sent_again_and_keeps_its_reward(caplog):
    # Together they take all the room for bodies. Each is told to continue once it has its share.
    hoarders = [send(head(size, "Expect: 100-continue\r\n")) for size in [MAX_BODY] * 6 + [16 << 20]]
    assert all(it.recv(100).startswith(b"HTTP/1.1 100") for it in hoarders)
    with ThreadPoolExecutor() as pool:
        scoring = pool.submit(score, RIGHT, SUMS)
        eventually(lambda: "Gateway Timeout (504)" in caplog.text or scoring.done())
        for hoarder in hoarders:
            hoarder.close()
        assert scoring.result()[0] == 1
    assert "Gateway Timeout (504)" in caplog.text
