import json
import random
import subprocess
import sys
import time
from pathlib import Path

from conftest import KIND

ROLLOUTS, KILLS = (50, 24) if KIND == "container" else (2, 6)
TICKS_EACH = 11


def start_trainer(daemon, job):
    command = [sys.executable, Path(__file__).with_name("chaos_trainer.py"), job, str(ROLLOUTS)]
    return subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)


def finish(client, trainer, job):
    """The trainer's results, and the files as a new caller finds them."""
    stdout, stderr = trainer.communicate()
    assert trainer.returncode == 0, stderr.decode()
    results = json.loads(stdout)
    assert sorted(it.id for it in client.list(job=job)) == sorted(it["id"] for it in results)
    assert sum(it.job == job for it in client.snapshots()) == ROLLOUTS
    for result in results:
        result["files"] = client.get(result.pop("id")).exec("md5sum /count /trail /heard").stdout
    client.job(job).remove()
    return results


def test_killing_the_trainer_and_the_daemon_changes_no_file_and_no_reward(daemon, client):
    began = time.monotonic()
    expected = finish(client, start_trainer(daemon, "calm"), "calm")
    tick = (time.monotonic() - began) / (ROLLOUTS * TICKS_EACH)

    choose, trainer, ticks = random.Random(4), start_trainer(daemon, "chaos"), 0
    for turn, point in enumerate(sorted(choose.sample(range(ROLLOUTS * TICKS_EACH - 1), KILLS))):
        while ticks <= point:
            byte = trainer.stderr.read(1)
            assert byte == b".", (byte + trainer.stderr.read()).decode()
            ticks += 1
        time.sleep(choose.random() * tick)
        if turn % 3 != 0:
            daemon.kill()
        if turn % 3 != 1:
            trainer.kill()
            trainer.communicate()
            trainer, ticks = start_trainer(daemon, "chaos"), 0
        if turn % 3 != 0:
            daemon.start()
    assert finish(client, trainer, "chaos") == expected
