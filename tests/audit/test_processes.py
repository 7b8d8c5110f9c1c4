"""Real processes on loopback: torchrun, and ranks that are killed."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from gradsight.robustness import load_result
from tests.audit.toys import EPS, assert_same, audit, examples, mortal

TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"),
    *("--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
]


@cache
def one_process():
    return audit(mortal(), *examples(), batch_size=5)


@pytest.fixture
def start(data, tmp_path):
    with ExitStack() as running:

        def launch(*launcher, out="run", **variables):
            command = f"-m gradsight audit tests.audit.toys:mortal data.npz --eps {EPS} --budget quick --batch-size 5"
            paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
            process = subprocess.Popen(
                [sys.executable, *launcher, *command.split(), "--out", out],
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": paths, "OUT": "run", "SIGNAL": "SIGKILL", **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            running.enter_context(process)
            running.callback(process.terminate)
            return process

        yield launch


def finish(process):
    output = process.communicate(timeout=280)[0]
    return process.returncode, output


def test_sigkill_then_resume_under_torchrun_which_restarts_a_killed_rank(start, tmp_path):
    assert finish(start(DOOMED_RANK="0"))[0] == -signal.SIGKILL
    code, output = finish(start(*TORCHRUN, "--max-restarts", "1", DOOMED_RANK="1"))
    assert code == 0, output
    assert "exitcode: -9" in output and output.count("Report: ") == 1 and "resumed after" in output, output
    assert_same(load_result(tmp_path / "run"), one_process())


def test_killed_rank_is_named_and_no_saved_batch_is_lost(start, tmp_path):
    """Without torchrun's agent, as when the dead rank is on another machine. That rank has a disk of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "DOOMED_RANK": "1"}
    leader, follower = start(RANK="0", **world), start(RANK="1", out="elsewhere", **world)
    code, output = finish(leader)
    assert code == 2 and "Lost rank 1" in output, output
    assert finish(follower)[0] == -signal.SIGKILL
    assert not (tmp_path / "elsewhere").exists()

    done = []
    result = audit(mortal(), *examples(), batch_size=5, out=tmp_path / "run", progress=lambda *at: done.append(at[1:]))
    assert (0, 24) not in done and (24, 24) in done
    assert_same(result, one_process())
