"""The least that a clean run can cost: a fork of a Python that has numpy loaded. `./dev bench calls` runs it."""

import importlib
import os
import sys
import time


def run_in_a_fork(program: str) -> tuple[int, bytes]:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.dup2(writer, 1)
        exec(program, {"__name__": "__main__"})
        sys.stdout.flush()
        os._exit(0)
    os.close(writer)
    _, status = os.waitpid(child, 0)
    output = os.read(reader, 4096)
    os.close(reader)
    return status, output


def main(program: str, expected: str, count: str, pause: str) -> None:
    importlib.import_module("numpy")
    times = []
    for _ in range(int(count)):
        if float(pause):
            time.sleep(float(pause))
        began = time.perf_counter_ns()
        result = run_in_a_fork(program)
        assert result == (0, expected.encode()), result
        times.append(time.perf_counter_ns() - began)
    print(*times, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
