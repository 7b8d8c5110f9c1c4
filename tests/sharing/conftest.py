from contextlib import ExitStack, contextmanager

import pytest

import gradsight.chain as sy
from gradsight.chain.workers.certificates import create_certificates
from gradsight.chain.workers.host import Host
from gradsight.chain.workers.server import WorkerServer

NAMES = ("alice", "bob", "carol", "dealer")
CASTS = ("two virtual", "three virtual", "three real")


class Cast:
    """Parties and a dealer, with the two verbs that every test needs."""

    def __init__(self, *workers):
        *self.parties, self.dealer = self.workers = workers

    def share(self, subject, **options):
        return sy.share(sy.fix_prec(subject), *self.parties, crypto_provider=self.dealer, **options)


def reveal(shared):
    return sy.float_prec(sy.get(shared))


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    create_certificates(folder, ["me", *NAMES])
    return folder


@contextmanager
def served(certs, hosts, timeout=120):
    """Real workers over TLS, served from threads of this process. Each handle gets its `server`."""
    with ExitStack() as stack:
        workers = []
        for host in hosts:
            server = WorkerServer(host, certs=certs, port=0).start()
            stack.callback(server.close)
            worker = sy.WebsocketClientWorker(port=server.port, id=host.id, certs=certs, timeout=timeout)
            worker.server = server
            workers.append(stack.enter_context(worker))
        yield workers


@pytest.fixture
def two():
    return Cast(*(sy.VirtualWorker(id=name) for name in ("alice", "bob", "dealer")))


@pytest.fixture(scope="module", params=CASTS)
def cast(request, certs):
    if request.param == "three real":
        with served(certs, map(Host, NAMES)) as workers:
            yield Cast(*workers)
    else:
        yield Cast(*(sy.VirtualWorker(id=name) for name in NAMES[request.param == "two virtual" :]))
