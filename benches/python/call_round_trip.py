"""Times function calls from Python. `./dev bench calls` runs it, with a daemon of its own."""

import sys
import time

import dsec


def main(image: str, program: str, expected: str, count: str, pause: str) -> None:
    client = dsec.Client()
    times = []
    for _ in range(int(count)):
        if float(pause):
            time.sleep(float(pause))
        began = time.perf_counter_ns()
        result = client.call(program, image=image, preload=["numpy"])
        assert result.ok and result.stdout == expected, result
        times.append(time.perf_counter_ns() - began)
    print(*times, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
