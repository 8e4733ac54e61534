"""Real processes in a Gloo group on the loopback interface, which run whatever functions a test sends them."""

import multiprocessing
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATIENCE = 120  # seconds
PRELOADED = ["torch._dynamo", "torch.distributed.tensor.debug"]  # imported once, not once a rank
groups = {}  # in a rank's process: by size, the group of the last so many ranks


class Ranks:
    def __init__(self, count, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, count, Path(folder), theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def attempt(self, size, function, *arguments):
        """Calls `function(group, *arguments)` in a group of `size`. Gives each rank's result, or its exception.

        Smaller groups leave out the first processes, so that ranks in a group differ from global ranks.
        """
        pipes = self.pipes[-size:]
        for pipe in pipes:
            pipe.send((size, function, arguments))
        deadline = time.monotonic() + PATIENCE
        return [_answer(pipe, deadline) for pipe in pipes]

    def run(self, size, function, *arguments):
        results = self.attempt(size, function, *arguments)
        for rank, result in enumerate(results):
            if isinstance(result, Exception):
                raise AssertionError(f"rank {rank} of {size} failed:\n{getattr(result, 'trace', result)}")
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _answer(pipe, deadline):
    assert pipe.poll(max(0, deadline - time.monotonic())), f"a rank hung for {PATIENCE} s"
    try:
        return pipe.recv()
    except EOFError:
        return ChildProcessError("the process ended")


def _serve(rank, count, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), timeout, count, rank)
    groups.update({size: dist.new_group(range(count - size, count), timeout) for size in range(1, count + 1)})
    while True:
        size, function, arguments = pipe.recv()
        try:
            pipe.send(function(groups[size], *arguments))
        except Exception as error:
            error.trace = traceback.format_exc()
            pipe.send(error)
        except pytest.fail.Exception:  # it is no Exception, and would end the rank that later tests need
            pipe.send(AssertionError(traceback.format_exc()))
