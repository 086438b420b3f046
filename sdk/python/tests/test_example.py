import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples/mend.py"


def test_the_policy_learns_to_mend_the_bug(daemon, client):
    output = subprocess.check_output([sys.executable, EXAMPLE], env=daemon.env, text=True)
    rewards = [float(it) for it in re.findall(r"mean reward ([\d.]+)", output)]
    assert rewards[-1] > 0.95 and rewards[0] < 0.8, output
    assert "1000 -> 1024" in output.splitlines()[-1]
    assert client.list(job="example-mend") == []
