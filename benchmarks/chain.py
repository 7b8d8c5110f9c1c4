"""What the hook and one link cost, and whether a worker stays flat over 10,000 operations."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import gradsight.chain as sy
from benchmarks.harness import Row, race, show

ADDS = 2_000
OPERATIONS = 10_000


class Nothing(sy.Link):
    def handle(self, call: sy.Call) -> object:
        return call.run()


def adding(x: torch.Tensor, log: list | None = None) -> Callable[[], None]:
    def run() -> None:
        for _ in range(ADDS):
            x + x
        if log:
            log.clear()

    return run


def overheads(rounds: int) -> Iterator[Row]:
    x, log = torch.ones(4), []

    def hooked() -> None:
        with sy.TorchHook(torch):
            adding(x)()

    links = {
        "LoggingTensor, to a logger that is off": adding(sy.LoggingTensor().on(x)),
        "LoggingTensor, to a list": adding(sy.LoggingTensor(log).on(x), log),
        "a user's link": adding(Nothing().on(x)),
    }
    seconds = race(rounds, plain=adding(x), hooked=hooked, **links)
    peer = f"plain PyTorch: {seconds['plain'] / ADDS * 1e6:.1f} µs"
    ratio = seconds["hooked"] / seconds["plain"]
    yield Row("Tiny add on plain tensors, hook in place", f"{ratio:.2f}x", peer, "1x, within noise", ratio < 1.1)
    for name in links:
        ratio = seconds[name] / seconds["plain"]
        yield Row(f"Tiny add through {name}", f"{ratio:.1f}x", peer, "at most 5x", ratio <= 5)


def resident_megabytes(process: int | str) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def flatness(kind: str, worker: sy.VirtualWorker | sy.WebsocketClientWorker, process: int | str, count: int) -> Row:
    x = sy.send(torch.zeros(1024), worker)  # 4 kB, so results that were never freed would add 40 MB
    for _ in range(count // 20):
        x = x + 1
    objects, memory = len(worker._objects), resident_megabytes(process)
    for _ in range(count):
        x = x + 1
    grown, swollen = len(worker._objects) - objects, resident_megabytes(process) - memory
    assert x.get()[0] == count + count // 20
    figure = f"{grown:+d} objects, {swollen:+.1f} MB"
    peer = f"before: {objects} object, {memory:.0f} MB"
    return Row(f"{count:,} operations on a {kind} worker", figure, peer, "flat", grown == 0 and swollen < 4)


def measure(rounds: int = 40, operations: int = OPERATIONS) -> Iterator[Row]:
    yield from overheads(rounds)
    if Path("/proc/self/status").exists():
        yield flatness("virtual", sy.VirtualWorker(id="bob"), "self", operations)
        with sy.spawn_workers(["bob"]) as (bob,):
            yield flatness("real", bob, bob.process.pid, operations)


if __name__ == "__main__":
    show(measure())
