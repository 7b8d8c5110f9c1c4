"""``gradsight worker``: hold data, and compute on it for clients."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from gradsight.errors import GradsightError

_MEGABYTE = 1 << 20


def command(
    id: Annotated[str, typer.Option(help="The worker's name, as in its certificate.")],
    data: Annotated[list[Path] | None, typer.Option(help="A data file that clients may use and fetch.")] = None,
    private: Annotated[list[Path] | None, typer.Option(help="A data file that they may use but not fetch.")] = None,
    certs: Annotated[Path, typer.Option(help="The folder that `gradsight certs` made.")] = Path("certs"),
    host: Annotated[str, typer.Option(help="The interface to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free port.")] = 8777,
    reader: Annotated[
        list[str] | None, typer.Option(help="A client that may fetch values derived from private data.")
    ] = None,
    max_elements: Annotated[int | None, typer.Option(help="The most elements that a reader may fetch at once.")] = None,
    share_with: Annotated[
        list[str] | None, typer.Option(help="A worker that may hold secret shares of private data.")
    ] = None,
    reveal: Annotated[str, typer.Option(help="What of those may be opened: nothing, averages or results.")] = "nothing",
    peer: Annotated[list[str] | None, typer.Option(help="A host where this worker may call other workers.")] = None,
    link: Annotated[list[str] | None, typer.Option(help="FILE.py:CLASS of a link that clients may send.")] = None,
    max_message_mb: Annotated[float, typer.Option(help="The largest message.")] = 256,
    max_result_mb: Annotated[float, typer.Option(help="The largest result of one operation.")] = 256,
    max_client_mb: Annotated[float, typer.Option(help="The most memory that one client may hold.")] = 2048,
    timeout: Annotated[float, typer.Option(help="Seconds of silence before a client or peer is given up.")] = 30,
    until_eof: Annotated[
        bool, typer.Option("--until-eof", help="Stop when standard input closes, as when a parent ends.")
    ] = False,
    more: Annotated[list[Path] | None, typer.Argument(hidden=True)] = None,
) -> None:
    """Serve tensors to clients over websockets with mutual TLS. Options that name things may be repeated."""
    if more and (private or not data):
        raise GradsightError(f"Is {more[0]} public or private? Put --data or --private before each file.")
    from gradsight.chain import register
    from gradsight.chain.workers.host import Host
    from gradsight.chain.workers.policy import Limits, Policy
    from gradsight.chain.workers.server import WorkerServer
    from gradsight.loading import load_object

    for spec in link or ():
        register(load_object(spec))
    limits = Limits(
        message_bytes=int(max_message_mb * _MEGABYTE),
        result_bytes=int(max_result_mb * _MEGABYTE),
        client_bytes=int(max_client_mb * _MEGABYTE),
        timeout=timeout,
    )
    worker = Host(id, Policy(reader or (), max_elements, share_with or (), reveal), limits)  # type: ignore[arg-type]
    for paths, is_private in (([*(data or ()), *(more or ())], False), (private or [], True)):
        for path in paths:
            for name, tensor in _arrays(path):
                tags = [f"#{name}", f"#{path.stem}", name, path.stem]
                worker.add_data(tensor, tags, private=is_private, name=f"{name} of {path.name}")
                kind = "private" if is_private else "public"
                print(f"{tags[0]!r} {tags[1]!r}: {tuple(tensor.shape)} {tensor.dtype}, {kind}")
    server = WorkerServer(worker, certs, port, host, peer or ())
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gradsight.chain.worker").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if until_eof:
        threading.Thread(target=_stop_at_eof, args=(server,), daemon=True).start()
    print(f"Worker {id!r} listening on wss://{host}:{server.port}", flush=True)
    with suppress(KeyboardInterrupt):
        server.serve_forever()
    server.close()


def _stop_at_eof(server: Any) -> None:
    while os.read(0, 1024):
        pass
    server.close()


def _arrays(path: Path) -> Iterator[tuple[str, Any]]:
    """A file's arrays as stored: under their own names, or as x and y if the format names none."""
    import numpy as np
    import torch

    from gradsight.loading import load_data
    from gradsight.loading.arrays import named_arrays
    from gradsight.loading.files import first_bytes
    from gradsight.loading.lazy import whole

    entries = None if path.is_dir() else named_arrays(path, first_bytes(path))
    if not entries:
        examples = load_data(path, layout="stored")
        yield from [("x", examples.x[:]), *([] if examples.y is None else [("y", examples.y)])]
        return
    for name, entry in entries.items():
        array = np.array(whole(entry.open()) if entry.shape else entry.open())
        if array.dtype.kind not in "biufc":
            print(f"Skipped {name!r} of {path}: it holds {array.dtype}, not numbers.")
            continue
        wide = array.dtype.kind == "u" and array.dtype.itemsize > 1  # PyTorch can do little with these
        yield name, torch.from_numpy(array.astype(np.int64 if wide else array.dtype.newbyteorder("=")))
