"""Runs rollouts in which every step shows if it is lost or repeated, and prints their results as JSON.

It knows nothing of crashes. It prints a dot for each command or file that it has come through.
"""

import asyncio
import json
import random
import sys

import dsec

JOB, ROLLOUTS = sys.argv[1], int(sys.argv[2])


def tick():
    print(".", end="", file=sys.stderr, flush=True)


async def rollout(client, number):
    choose = random.Random(number)
    box = await client.create(job=JOB, key=f"rollout-{number}", memory="256M", disk="64M")
    seen = []

    async def run(where, script, **options):
        result = await where.exec(script, **options)
        seen.append((result.exit_code, result.stdout_bytes[-40:].hex(), len(result.stdout_bytes)))
        tick()

    await box.write("/count", "0\n")
    step = (
        "n=$(($(cat /count) + 1)); echo $n >/count; echo {} $n >>/trail; sleep .0$((n % 9)); seq $((n * 3000)); exit $n"
    )
    await run(box, step.format("first"))
    snapshot = await box.snapshot()
    await run(box, step.format("undone"))
    await box.rollback(snapshot)
    await run(box, "cat >>/trail; wc -c /trail", stdin=choose.randbytes(300_000))
    await box.write("/count", (await box.read("/count")).strip() + b"0\n")
    tick()
    (child,) = await box.fork()
    await box.remove()

    shell = child.shell()
    await run(shell, "cd /tmp; total=1")
    background = await child.start('while read -r line; do echo "$line" >>/heard; done', stdin=True)
    for turn in range(3):
        await background.write(f"turn {turn}\n")
        if choose.random() < 0.3:
            await child.pause()
        await run(shell, f"total=$((total * 7 + {choose.randrange(100)})); echo $PWD $total | tee -a /trail")
        await run(child, step.format(turn))
    await background.close_stdin()
    return {"reward": (await background.wait()).exit_code + sum(it[0] for it in seen), "seen": seen, "id": child.id}


async def main():
    async with dsec.AsyncClient(reconnect_for="3m") as client:
        results = await asyncio.gather(*(rollout(client, number) for number in range(ROLLOUTS)))
    json.dump(results, sys.stdout)


asyncio.run(main())
