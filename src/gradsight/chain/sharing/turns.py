"""Virtual parties take turns in the caller's thread. Waking a thread for every round costs more than the arithmetic."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from greenlet import getcurrent, greenlet


class _Player(greenlet):
    can_go_on: Callable[[], bool] = staticmethod(lambda: True)


def in_turns(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each task's result. A task runs until it calls `wait_until`."""
    players, results = [_Player(task) for task in tasks], dict[int, Any]()
    try:
        # PyTorch's modes belong to the thread, so no player may switch this one on or off under another.
        with torch.inference_mode(False):
            while waiting := [rank for rank, player in enumerate(players) if not player.dead]:
                # If all are stuck, one is told so, and its failure frees the others.
                for rank in [rank for rank in waiting if players[rank].can_go_on()] or waiting[:1]:
                    results[rank] = players[rank].switch()
    except BaseException:
        for player in filter(None, players):  # those that are under way
            with suppress(Exception):
                player.throw()
        raise
    return [results[rank] for rank in range(len(players))]


def is_taking_turns() -> bool:
    return isinstance(getcurrent(), _Player)


def wait_until(condition: Callable[[], bool]) -> None:
    """Let the other tasks run until `condition` holds, or until none of them can go on either."""
    player: Any = getcurrent()
    if not condition():
        player.can_go_on = condition
        player.parent.switch()
