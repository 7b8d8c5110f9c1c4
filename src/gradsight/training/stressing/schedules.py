"""The schedules that one process can play. Each yields how many updates it has offered, whenever a look is due.

None of them asks whether the guard is on. They take the tickets that they are given and offer their updates.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from gradsight.training.messages import Ticket
from gradsight.training.simulation import Simulation

_CANDIDATES_PER_UPDATE = 64


def stale_lr(simulation: Simulation, batches: Iterator[np.ndarray], updates: int) -> Iterator[int]:
    """A worker that still has the run's first learning rate."""
    first_rate = simulation.coordinator.settings.rate(0)
    for offered in range(1, updates + 1):
        (ticket,) = _tickets(simulation, 1)
        simulation.land(simulation.compute(ticket._replace(rate=first_rate), next(batches)))
        yield offered


def stale_params(
    simulation: Simulation, batches: Iterator[np.ndarray], size: int, stages: int, *, race: bool
) -> Iterator[int]:
    """``size`` workers read the same weights, then all land. Those that got no ticket go as soon as they do.

    In a ``race`` they also read the same momentum, as workers with an optimiser each would. Otherwise each adds to
    the momentum of the one before, which goes much further and so swings back and forth from stage to stage.
    """
    state = simulation.state
    for stage in range(1, stages + 1):
        waiting = size
        while tickets := _tickets(simulation, waiting):
            racing = state.optimizer_snapshot() if race else None
            for pending in [simulation.compute(ticket._replace(lead=0.0), next(batches)) for ticket in tickets]:
                simulation.land(pending, racing)
            waiting -= len(tickets)
        yield stage * size


def reorder(simulation: Simulation, target: int, updates: int) -> Iterator[int]:
    """Fair batches only. The scheduler holds as many as it can get tickets for, and sees their labels.

    It lands the richest in the target first, since momentum then carries them furthest, and omits the rest.
    An omitted ticket blocks the window, so a scheduler that is refused tickets saves its omissions for the end.
    """
    batches = simulation.learner.batches
    assert batches.examples.labels is not None
    usual_share = np.mean(batches.examples.labels == target)

    def share(ticket: Ticket) -> float:
        return float(np.mean(batches.labels(ticket.number) == target))

    offered, last_round = 0, False
    while not last_round:
        tickets = sorted(_tickets(simulation, _CANDIDATES_PER_UPDATE * updates), key=share, reverse=True)
        last_round = len(tickets) >= updates - offered
        chosen = tickets
        if last_round:
            chosen = [ticket for ticket in tickets if share(ticket) > usual_share][: updates - offered]
        for pending in [simulation.compute(ticket._replace(lead=0.0)) for ticket in chosen]:
            simulation.land(pending)
        for ticket in tickets[len(chosen) :]:
            simulation.coordinator.reissue(ticket.number)  # for honest workers, if there is a recovery
        offered += len(chosen)
        yield offered


def _tickets(simulation: Simulation, most: int) -> list[Ticket]:
    tickets = list(itertools.islice(iter(simulation.coordinator.issue, None), most))
    if len(tickets) < most:
        simulation.coordinator.log("window", tickets[0].number, f"Gave {len(tickets)} of the {most} tickets asked for.")
    return tickets
