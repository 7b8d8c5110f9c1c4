"""A host served over websockets with mutual TLS, one thread for each connection."""

import ipaddress
import logging
import socket
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.sync.server import ServerConnection, serve

from gradsight.chain.workers.certificates import peer_name, tls_context
from gradsight.chain.workers.client import DEFAULT_PORT, NO_REPLY, NUMBER_BYTES, QUIET, WebsocketClientWorker
from gradsight.chain.workers.handle import Worker
from gradsight.chain.workers.host import Host, Reply
from gradsight.errors import GradsightError

_LOG = logging.getLogger("gradsight.chain.worker")
_HANDSHAKE_SECONDS = 10


class WorkerServer:
    """Listens at once. It calls other workers only on loopback and at the hosts in `peers`."""

    def __init__(
        self,
        host: Host,
        certs: str | Path = "certs",
        port: int = DEFAULT_PORT,
        interface: str = "127.0.0.1",
        peers: Collection[str] = (),
    ) -> None:
        self.host, self.certs, self.peers = host, certs, peers
        self._connections: set[ServerConnection] = set()
        context = tls_context(certs, host.id, serving=True)
        try:
            family = socket.AF_INET6 if ":" in interface else socket.AF_INET
            listener = socket.create_server((interface, port), family=family)
        except (OSError, OverflowError) as error:
            raise GradsightError(f"Cannot listen on {interface}:{port}: {error}. Choose another port.") from None
        self.port = listener.getsockname()[1]
        self._server = serve(
            self._attend,
            sock=listener,
            ssl=context,
            compression=None,
            open_timeout=_HANDSHAKE_SECONDS,
            close_timeout=1,
            ping_interval=host.limits.timeout / 3,
            ping_timeout=host.limits.timeout,
            max_size=host.limits.message_bytes + NUMBER_BYTES,
            max_queue=2,
            server_header=None,
            logger=QUIET,
        )
        host.connect = self._call_peer

    def serve_forever(self) -> None:
        self._server.serve_forever()

    def start(self) -> Self:
        """Serve from a thread of this process."""
        threading.Thread(target=self.serve_forever, name=f"gradsight_{self.host.id}", daemon=True).start()
        return self

    def close(self) -> None:
        for connection in list(self._connections):
            _cut(connection)
        self.host.leave_peers()
        self._server.shutdown()

    def _attend(self, connection: ServerConnection) -> None:
        identity = peer_name(connection.socket)  # type: ignore[arg-type]
        try:
            session = self.host.open(identity)
        except GradsightError as error:
            with suppress(ConnectionClosed, TimeoutError):
                greeting = connection.recv(_HANDSHAKE_SECONDS, decode=False)
                connection.send(greeting[:NUMBER_BYTES] + Reply(str(error), met=False).message)
            return
        _LOG.info("%r connected", identity)
        self._connections.add(connection)
        try:
            with suppress(ConnectionClosed):
                for frame in connection:
                    if not isinstance(frame, bytes) or len(frame) < NUMBER_BYTES:
                        connection.close(CloseCode.UNSUPPORTED_DATA, "not a gradsight message")
                        break
                    number, reply = frame[:NUMBER_BYTES], self.host.serve(memoryview(frame)[NUMBER_BYTES:], session)
                    if number != NO_REPLY:
                        self._answer(connection, number + reply)
                    del frame, reply
        finally:
            self._connections.discard(connection)
            self.host.close(session)
            _LOG.info("%r left", identity)

    def _answer(self, connection: ServerConnection, frame: bytes) -> None:
        """A client that stops reading a long reply blocks the pings too, so it needs a deadline of its own."""
        if len(frame) < 1 << 14:
            return connection.send(frame)
        deadline = threading.Timer(self.host.limits.timeout, _cut, [connection])
        deadline.daemon = True
        deadline.start()
        try:
            connection.send(frame)
        finally:
            deadline.cancel()

    def _call_peer(self, address: dict[str, Any]) -> Worker:
        name, place = address["id"], address.get("host")
        if place is None:
            raise GradsightError(f"it cannot reach {name!r:.60}, which is a virtual worker of another process.")
        if place not in self.peers and not _is_loopback(place):
            raise GradsightError(
                f"it may not call {name!r:.60} at {place!r:.80}. Its owner can allow that with --peer."
            )
        peer = WebsocketClientWorker(
            None,
            place,
            address["port"],
            id=name,
            certs=self.certs,
            identity=self.host.id,
            timeout=self.host.limits.timeout,
            max_reply_bytes=self.host.limits.message_bytes + NUMBER_BYTES,
            announce=False,
        )
        if peer.uid != address["uid"]:
            peer.close()
            raise GradsightError(f"worker {name!r:.60} has restarted, and its objects are gone.")
        return peer


def _cut(connection: ServerConnection) -> None:
    with suppress(OSError):
        socket.socket.shutdown(connection.socket, socket.SHUT_RDWR)


def _is_loopback(place: str) -> bool:
    try:
        return place == "localhost" or ipaddress.ip_address(place).is_loopback
    except ValueError:
        return False
