"""Real workers in child processes, for trying things out on one machine."""

import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gradsight.chain.workers.certificates import create_certificates
from gradsight.chain.workers.client import WebsocketClientWorker
from gradsight.errors import GradsightError

_START_SECONDS = 180


@contextmanager
def spawn_workers(
    workers: Mapping[str, Sequence[str | Path]] | Sequence[str],
    certs: str | Path | None = None,
    identity: str = "me",
    timeout: float = 30.0,
) -> Iterator[list[WebsocketClientWorker]]:
    """Run ``gradsight worker`` for each id, with its further arguments, and connect. They stop when the block ends."""
    extras = workers.values() if isinstance(workers, Mapping) else ()
    if any(isinstance(words, (str, Path)) for words in (workers, *extras)):  # a string would be read letter by letter
        raise GradsightError('spawn_workers takes lists: ["bob", "alice"], or {"bob": ["--data", "bob.npz"]}.')
    arguments = workers if isinstance(workers, Mapping) else dict.fromkeys(workers, ())
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        certs = certs or scratch / "certs"
        create_certificates(certs, [identity, *arguments])
        processes = {}
        for name, extra in arguments.items():
            command = ["worker", "--id", name, "--certs", certs, "--port", "0", "--until-eof", *extra]
            errors = stack.enter_context((scratch / f"{name}.log").open("w"))
            processes[name] = subprocess.Popen(
                [sys.executable, "-m", "gradsight", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            stack.enter_context(processes[name])
            stack.callback(processes[name].kill)
        connections = []
        for name, process in processes.items():
            port = _port(name, process, scratch / f"{name}.log")
            worker = WebsocketClientWorker(port=port, id=name, certs=certs, identity=identity, timeout=timeout)
            worker.process = process
            connections.append(stack.enter_context(worker))
        yield connections


def _port(name: str, process: subprocess.Popen[bytes], log: Path) -> int:
    deadline = threading.Timer(_START_SECONDS, process.kill)
    deadline.start()
    try:
        for line in process.stdout or ():
            if found := re.search(rb"listening on wss://.*:(\d+)", line):
                return int(found[1])
    finally:
        deadline.cancel()
    raise GradsightError(f"Worker {name!r} did not start. {log.read_text().strip()[-1000:]}")
