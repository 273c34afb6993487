"""Long-lived gloo ranks. Starting them costs seconds, so many cases share one process group."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import time
import traceback
import warnings

import pytest
import torch

TIMEOUT = 180


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _join_on_cpu():
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=TIMEOUT))


def _serve(rank, count, port, pipe, environment, set_up):
    os.environ.clear()
    os.environ.update(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_SIZE=str(count))
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    set_up()
    while True:
        try:
            function, args, kwargs = pipe.recv()
            torch.manual_seed(0)
            # Plain pickle copies tensors, where multiprocessing's would share their memory.
            pipe.send((True, pickle.dumps(function(*args, **kwargs))))
        except EOFError:
            return
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class RankPool:
    def __init__(self, count, set_up=_join_on_cpu, start_method="forkserver"):
        self.count, self._processes, self._pipes = count, [], []
        self._set_up, self._start_method = set_up, start_method

    def _start(self):
        context, port = multiprocessing.get_context(self._start_method), free_port()
        context.set_forkserver_preload(["tests.preloaded"])
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = rank, self.count, port, theirs, dict(os.environ), self._set_up
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def run(self, function, *args, **kwargs):
        """Each rank's result. An error or a hang on any rank fails the test."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        results, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            try:
                succeeded, outcome = ready[0].recv() if ready else (False, "timed out")
            except EOFError:
                succeeded, outcome = False, "the process died"
            if not succeeded:
                rank = self._pipes.index((ready or waiting)[0])
                self.stop()
                pytest.fail(f"rank {rank}: {outcome}", pytrace=False)
            results[ready[0]] = pickle.loads(outcome)
        return [results[pipe] for pipe in self._pipes]


def pools(kind=RankPool):
    """The body of a fixture: a pool per world size, stopped at the end."""
    started = {}
    yield lambda count: started.setdefault(count, kind(count))
    for pool in started.values():
        pool.stop()
