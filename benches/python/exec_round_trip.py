"""Times `exec` from Python beside a local spawn. `./dev bench exec` runs it, with a daemon of its own."""

import asyncio
import random
import subprocess
import sys
import time
from collections.abc import Callable

import dsec

COMMAND = ["/bin/true"]
TARGET = 2
WARM_UP = 20


def percentile_ms(times: list[float], percent: int) -> float:
    return sorted(times)[-(-len(times) * percent // 100) - 1] * 1000


def timed(run: Callable[[], bool]) -> float:
    began = time.perf_counter()
    assert run()
    return time.perf_counter() - began


async def timed_async(box: dsec.AsyncSandbox) -> float:
    began = time.perf_counter()
    assert (await box.exec(COMMAND)).ok
    return time.perf_counter() - began


def main(samples: int) -> None:
    loop = asyncio.new_event_loop()
    box = dsec.Client().create(kind="container")
    same_box = loop.run_until_complete(dsec.AsyncClient().get(box.id))
    contenders: dict[str, Callable[[], float]] = {
        "subprocess.run": lambda: timed(lambda: subprocess.run(COMMAND).returncode == 0),
        "Sandbox.exec": lambda: timed(lambda: box.exec(COMMAND).ok),
        "AsyncSandbox.exec": lambda: loop.run_until_complete(timed_async(same_box)),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(WARM_UP + samples):
        for name in random.sample(list(contenders), len(contenders)):
            # So that none pays for the clearing up after another.
            time.sleep(0.001)
            times[name].append(contenders[name]())

    print("From the call to the result of `/bin/true`: locally, and journalled under a key in a container of")
    print(f"the image `host`. n = {samples} each, interleaved in random order, 1 ms apart.\n")
    print("| | p50 ms | p99 ms | p50 / subprocess.run's | Target |\n|---|--:|--:|--:|---|")
    yardstick = percentile_ms(times["subprocess.run"][WARM_UP:], 50)
    for name, series in times.items():
        p50, p99 = (percentile_ms(series[WARM_UP:], percent) for percent in (50, 99))
        verdict = "" if name == "subprocess.run" else f"{TARGET}: {'met' if p50 <= TARGET * yardstick else 'MISSED'}"
        print(f"| {name} | {p50:.2f} | {p99:.2f} | {p50 / yardstick:.2f} | {verdict} |")


if __name__ == "__main__":
    main(int(sys.argv[1]))
