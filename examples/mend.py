"""A small, complete RL loop. `./dev example` runs it.

The task is this repository's own SDK, with a bug put into one file. The policy is a softmax over edits
of one token. Each round forks a group of rollouts from the broken state, has each make the edit that
was drawn for it, and rewards it with the share of the file's tests that then pass. The policy moves
towards the edits that beat their group's mean.

Kill it, or the daemon, and run it again: the finished steps come from the journal.
"""

import asyncio
import math
import random
import re
from dataclasses import dataclass
from pathlib import Path

import msgpack

import dsec

REPOSITORY = Path(__file__).resolve().parents[1] / "sdk/python"
FILE = "src/dsec/_units.py"
TEST = ["python3", "-m", "unittest", "tests/test_units.py"]
BUG = ("1024 **", "1000 **")
SWAPS = {"1000": "1024", "1024": "1000", "<=": "<", "ceil": "floor", "and": "or", "*": "+", "-1": "0"}

JOB = "example-mend"
ROUNDS = 12
GROUP = 12
LEARNING_RATE = 0.6


@dataclass(frozen=True)
class Edit:
    description: str
    source: str


def edits_of(source: str) -> list[Edit]:
    edits = []
    for token in re.finditer(r"\b(1000|1024|ceil|and)\b|(?<= )(<=|\*|-1)(?=\s)", source):
        old, new, line = token[0], SWAPS[token[0]], source.count("\n", 0, token.start()) + 1
        edits.append(Edit(f"line {line}: {old} -> {new}", source[: token.start()] + new + source[token.end() :]))
    return edits


def softmax(logits: list[float]) -> list[float]:
    weights = [math.exp(logit - max(logits)) for logit in logits]
    return [weight / sum(weights) for weight in weights]


async def reward(rollout: dsec.AsyncSandbox, edit: Edit) -> float:
    """A failure of the platform raises, and so can never pass for a low reward."""
    async with rollout:
        await rollout.write(FILE, edit.source)
        result = await rollout.exec(TEST, timeout="1m")
    verdicts = result.stderr.partition("\n")[0]
    return verdicts.count(".") / len(verdicts) if re.fullmatch(r"[.FE]+", verdicts) else 0.0


async def set_up(client: dsec.AsyncClient) -> tuple[dsec.AsyncSandbox, str]:
    """The sandbox with the bug in it, and the file as it is there."""
    can_run_microvms = "microvm" not in (await client.host()).unavailable
    base = await client.create(
        kind="microvm" if can_run_microvms else "container",
        workdir="/repo",
        env={"PYTHONPATH": "src:/vendor"},
        job=JOB,
        key="base",
    )
    await base.upload(f"{REPOSITORY}/.", "/repo")
    await base.upload(Path(msgpack.__file__).parent, "/vendor/")
    source = (await base.read(FILE)).decode().replace(*BUG)
    await base.write(FILE, source)
    # This also leaves Python's caches warm, for every fork.
    print((await base.exec(TEST)).stderr.splitlines()[-1], "before any edit")
    return base, source


async def train(client: dsec.AsyncClient) -> None:
    base, source = await set_up(client)
    edits = edits_of(source)
    logits = [0.0] * len(edits)
    # Seeded, so that a second run asks for the same steps.
    choose = random.Random(1)

    for number in range(1, ROUNDS + 1):
        drawn = choose.choices(range(len(edits)), softmax(logits), k=GROUP)
        rollouts = await base.fork(GROUP)
        rewards = await asyncio.gather(*(reward(box, edits[it]) for box, it in zip(rollouts, drawn, strict=True)))
        mean = sum(rewards) / GROUP
        spread = math.sqrt(sum((it - mean) ** 2 for it in rewards) / GROUP)
        # The advantages sum to zero, so this is the whole gradient.
        for index, earned in zip(drawn, rewards, strict=True):
            logits[index] += LEARNING_RATE * (earned - mean) / (spread + 1e-6)
        print(f"round {number:2}: mean reward {mean:.2f}", flush=True)

    probability, best = max(zip(softmax(logits), range(len(edits)), strict=True))
    print(f"of {len(edits)} edits, the policy now picks {edits[best].description} with probability {probability:.2f}")


async def main() -> None:
    async with dsec.AsyncClient() as client:
        job = client.job(JOB)
        # If this process dies, the job is paused after a minute and removed an hour later.
        async with job.lease(ttl="1m", grace="1h"):
            await train(client)
        await job.remove()


if __name__ == "__main__":
    asyncio.run(main())
