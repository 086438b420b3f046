"""What the operator does is never blamed on a program. Each test needs a daemon of its own."""

import os
import subprocess

from gateway import Sleeper, assert_refused, post, receive


def test_a_closed_route_says_how_to_open_it():
    assert_refused(post("print(1)", stdin="x" * (8 << 20)), 401, "--open-run-code", "open_run_code = true")


def test_a_missing_image_is_a_sandbox_error():
    assert_refused(post("print(1)"), 200, "absent")


def test_a_shutdown_asks_for_another_try():
    sleeper = Sleeper()
    subprocess.run([os.environ["DSEC_TEST_DSEC"], "shutdown"], check=True)
    assert receive(sleeper.connection).status == 504


def test_a_call_with_no_turn_is_shed():
    sleeper = Sleeper()
    assert_refused(post("print(1)", compile_timeout=0, run_timeout=60), 504, "turn", "try again")
    sleeper.connection.close()
    assert post("print(1)").json()["status"] == "Success"
