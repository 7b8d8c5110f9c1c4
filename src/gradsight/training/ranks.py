"""The processes that torchrun started: how they find each other, send tensors, and notice a death."""

import json
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from gradsight.errors import GradsightError
from gradsight.training.worker import Unreachable

SERVER = 0
_BEAT_SECONDS = 0.5
_LONGEST_SILENCE_SECONDS = 20.0
_FOREVER = timedelta(days=365)  # heartbeats, not Gloo's timeout, decide who is dead


class Ranks:
    """This process's place among the ranks. While entered, it sends heartbeats and listens for its peers'."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self.rank, self.size, self.restarted = rank, size, attempt > 0
        # Counted, so that a script may call train() more than once.
        call = store.add(f"gradsight/{attempt}/calls/{rank}", 1)
        self._store, self._prefix = store, f"gradsight/{attempt}/{call}"
        self._silence = min(timeout, _LONGEST_SILENCE_SECONDS)
        peers = range(1, size) if rank == SERVER else [SERVER]
        self._deadlines = dict.fromkeys(peers, time.monotonic() + timeout)
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, args=(self._client(),), daemon=True)
        self.farewell: str | None = None

    def __enter__(self) -> Self:
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and self.rank == SERVER:
            with suppress(RuntimeError):
                self._client().set("farewell", str(error) or type(error).__name__)
                time.sleep(3 * _BEAT_SECONDS)  # the store may end with this process
        self._stop.set()
        self._heart.join(self._silence)

    def is_silent(self, peer: int) -> bool:
        return time.monotonic() > self._deadlines[peer]

    def connect(self, peer: int) -> "Channel":
        """Each worker has a group of its own with the server, so that one death breaks no other connection."""
        try:
            store = dist.PrefixStore(f"pair/{max(self.rank, peer)}", self._client())
            return Channel(dist.ProcessGroupGloo(store, int(self.rank != SERVER), 2, _FOREVER))
        except RuntimeError as error:
            raise Unreachable from error

    def _client(self) -> dist.Store:
        # A connection of its own, since a wait on a shared one would hold up the heartbeats.
        return dist.PrefixStore(self._prefix, self._store.clone())

    def _beat(self, store: dist.Store) -> None:
        heard = dict.fromkeys(self._deadlines, 0)
        with suppress(RuntimeError):  # without the store, every peer falls silent
            while not self._stop.is_set():
                store.add(f"beats/{self.rank}", 1)
                for peer, before in heard.items():
                    heard[peer] = store.add(f"beats/{peer}", 0)
                    if heard[peer] != before:
                        self._deadlines[peer] = time.monotonic() + self._silence
                if store.check(["farewell"]):
                    self.farewell = store.get("farewell").decode(errors="replace")
                self._stop.wait(_BEAT_SECONDS)


class Channel:
    """Messages of JSON and safetensors between two ranks. Nothing is pickled."""

    def __init__(self, group: Any) -> None:
        self._group, self._peer = group, 1 - group.rank()

    def send(self, fields: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> None:
        text = json.dumps(fields).encode()
        packed = safetensors.torch.save({name: part.contiguous() for name, part in (tensors or {}).items()})
        self._exchange(self._group.send, torch.tensor([len(text), len(packed)]))
        self._exchange(self._group.send, torch.frombuffer(bytearray(text) + packed, dtype=torch.uint8))

    def receive(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        text, packed = self._exchange(self._group.recv, torch.empty(2, dtype=torch.int64)).tolist()
        body = self._exchange(self._group.recv, torch.empty(text + packed, dtype=torch.uint8)).numpy()
        return json.loads(body[:text].tobytes()), safetensors.torch.load(body[text:].tobytes())

    def _exchange(self, operation: Any, tensor: Tensor) -> Tensor:
        try:
            operation([tensor], self._peer, 0).wait(_FOREVER)
        except RuntimeError as error:
            raise Unreachable from error
        return tensor


def join(timeout: float) -> Ranks | None:
    """Meet the other ranks, or return None when this process was not started as one of several."""
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdigit() or int(size) < 2 or not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        return None
    try:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        return Ranks(store, rank, int(size), timeout)
    except (RuntimeError, ValueError) as error:
        raise GradsightError(
            f"Cannot meet the other ranks at {os.environ['MASTER_ADDR']}: {str(error).splitlines()[0]} "
            "Start every machine with the same torchrun options, or raise --timeout."
        ) from error
