"""Streaming batches through an audit: in one process or several, in memory or into a folder."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from gradsight.errors import GradsightError
from gradsight.intercept.seeding import seeded
from gradsight.robustness.custody import Custody
from gradsight.robustness.identity import Identity, identify
from gradsight.robustness.job import Job, Subject
from gradsight.robustness.ledger import Batch, Ledger
from gradsight.robustness.ranks import Ranks
from gradsight.robustness.result import AuditResult
from gradsight.robustness.settings import Request
from gradsight.robustness.summing import sum_up

if TYPE_CHECKING:
    from gradsight.robustness.folder import RunFolder

Progress = Callable[[str, int, int], None]


def lead(
    subject: Subject, request: Request, folder: "RunFolder | None", progress: Progress, ranks: Ranks
) -> AuditResult:
    """Run an audit, alone or as rank 0."""
    progress("Checking the model and the data", 0, 0)
    with _prepared(subject, request) as job:
        count, shape, dtype = job.inputs.count, job.inputs.shape, job.classifier.dtype
        starts = [start for start, _ in job.inputs.spans()]
        ledger = Ledger(count, request.radii)
        if folder or ranks.size > 1:
            identity = _identify(job)
            _check_that_ranks_agree(identity, ranks)
            if folder:
                folder.begin(identity)
        pending = _resume(folder, starts, ledger) if folder else starts
        for rank in range(1, ranks.size):
            ranks.send(json.dumps(pending[rank :: ranks.size]).encode(), rank)

        progress("Locating and repairing", 0, 0)
        job.examination  # noqa: B018
        doing = f"Attacking (resumed after {ledger.done} examples)" if ledger.done else "Attacking"
        progress(doing, ledger.done, count)
        adversarial = torch.empty(0 if folder else count, *shape, dtype=dtype)
        for turn, start in enumerate(pending):
            rank = turn % ranks.size
            batch = Batch.from_bytes(ranks.receive(rank)) if rank else job.attack(start)
            if folder:
                folder.save(batch)
            else:
                adversarial[start : start + len(batch.adversarial)] = batch.adversarial
            ledger.add(batch)
            progress(doing, ledger.done, count)
        for rank in range(1, ranks.size):
            ranks.send(b"received", rank)

        if folder:
            adversarial = folder.gather(starts, (count, *shape), dtype)
        with seeded(request.seed):  # as if no batch had run in this process
            result = sum_up(job, ledger, adversarial)
        if folder:
            folder.finish(result)
        return result


def follow(subject: Subject, request: Request, ranks: Ranks) -> None:
    """Attack the batches that rank 0 hands out, and send it what is found."""
    from gradsight.robustness.formats import encode

    with _prepared(subject, request) as job:
        ranks.send(encode(Identity, _identify(job)), 0)
        for start in json.loads(ranks.receive(0)):
            ranks.send(job.attack(start).to_bytes(), 0)
        ranks.receive(0)  # leaving sooner could cut off the last batch


@contextmanager
def _prepared(subject: Subject, request: Request) -> Iterator[Job]:
    with torch.inference_mode(False), torch.enable_grad(), seeded(request.seed), Custody() as custody:
        try:
            yield Job(subject, request, custody)
        except torch.OutOfMemoryError as error:
            raise GradsightError("The device ran out of memory. Lower --batch-size (batch_size).") from error


def _identify(job: Job) -> Identity:
    return identify(job.classifier, job.custody, job.read(0, job.inputs.batch_size), job.data_hash, job.settings)


def _check_that_ranks_agree(identity: Identity, ranks: Ranks) -> None:
    from gradsight.robustness.formats import decode

    for rank in range(1, ranks.size):
        if differences := identity.differences(decode(Identity, ranks.receive(rank), f"Rank {rank}'s greeting")):
            raise GradsightError(
                f"Rank {rank} has {'; '.join(differences)}. Every rank needs the same files and the same flags."
            )


def _resume(folder: "RunFolder", starts: list[int], ledger: Ledger) -> list[int]:
    """Enter the saved batches, and return the starts of the others."""
    pending = []
    for start in starts:
        if batch := folder.saved(start):
            ledger.add(batch)
        else:
            pending.append(start)
    return pending
