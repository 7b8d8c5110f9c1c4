"""Runs several ranks as forks of one process, which saves importing PyTorch in each. All of it is on loopback."""

import multiprocessing
import os
import socket
from contextlib import contextmanager

import torch.distributed as dist

from gradsight import GradsightError


@contextmanager
def ranks(size, job):
    """Yields the processes, and a function that waits for what ``job(rank)`` gave or raised in one of them."""
    context = multiprocessing.get_context("fork")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    pipes = [context.Pipe(duplex=False) for _ in range(size)]

    def main(rank):
        listener.close()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        try:
            pipes[rank][1].send(job(rank))
        except GradsightError as error:
            pipes[rank][1].send(str(error))

    def outcome(rank):
        assert pipes[rank][0].poll(200), f"rank {rank} gave no answer"
        return pipes[rank][0].recv()

    processes = [context.Process(target=main, args=(rank,)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        # As torchrun's agent does, this process keeps the store.
        store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
        yield processes, outcome
        del store
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
            process.join()
