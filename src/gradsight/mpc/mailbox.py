"""Where one party's incoming messages wait until its protocol asks for them."""

import queue
import threading
from collections import defaultdict

from gradsight.errors import GradsightError
from gradsight.mpc.randomness import Words


class StepAbandoned(GradsightError):
    """A step cannot go on because of a failure elsewhere."""


class Mailbox:
    """Messages by step and sender, in the order sent. A faster peer may post for a step that has not begun here."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: defaultdict[tuple[int, int], queue.SimpleQueue[Words | None]] = defaultdict(queue.SimpleQueue)
        self._over = -1  # every step up to this one
        self._reason = ""

    def post(self, step: int, sender: int, words: Words) -> None:
        with self._lock:
            if step > self._over:
                self._queues[step, sender].put(words)

    def take(self, step: int, sender: int, timeout: float) -> Words | None:
        """The next message, or None if none comes in time."""
        with self._lock:
            if step <= self._over:
                raise StepAbandoned(self._reason)
            waiting = self._queues[step, sender]
        try:
            words = waiting.get(timeout=timeout)
        except queue.Empty:
            return None
        if words is None:
            raise StepAbandoned(self._reason)
        return words

    def end(self, step: int, reason: str = "The step is over.") -> None:
        """Drop all mail up to `step`. Whoever still waits for some gets an error with `reason`."""
        with self._lock:
            if step <= self._over:
                return
            self._over, self._reason = step, reason
            for place in [place for place in self._queues if place[0] <= step]:
                self._queues.pop(place).put(None)
