"""Uses the sandbox that is named from Ray's actors and tasks."""

import os
import sys
import tempfile

import ray

import dsec


@ray.remote(max_restarts=1, max_task_retries=1)
class Worker:
    def roll_out(self, box):
        steps = box.steps("worker")
        if not steps.exec("echo one >>/f").recorded:
            os._exit(1)
        return steps.exec("echo two >>/f")


@ray.remote
def append(box):
    return box.exec("echo shared >>/f")


with tempfile.TemporaryDirectory() as scratch:
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=scratch)
    shared = ray.put(dsec.Client().get(sys.argv[1]))
    assert ray.get(Worker.remote().roll_out.remote(shared)).ok
    assert all(it.ok for it in ray.get([append.remote(shared) for _ in range(2)]))
    ray.shutdown()
