"""Where one party's incoming messages wait until its protocol asks for them."""

import queue
import threading
from collections import Counter, defaultdict

from gradsight.errors import GradsightError
from gradsight.mpc.randomness import Words
from gradsight.mpc.ranges import check_memory

_ENVELOPE_WORDS = 128  # so that empty messages are not free


class Mailbox:
    """Messages by step and sender, in the order sent. A faster peer may post for a step that has not begun here."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes, self._waiting_words = memory_bytes, Counter[int]()
        self._lock = threading.Lock()
        self._queues: defaultdict[tuple[int, int], queue.SimpleQueue[Words | None]] = defaultdict(queue.SimpleQueue)
        self._over = -1  # every step up to this one
        self._reason = ""

    def post(self, step: int, sender: int, words: Words) -> None:
        with self._lock:
            if step > self._over:
                check_memory(self._waiting_words.total() + words.size + _ENVELOPE_WORDS, self._memory_bytes)
                self._waiting_words[step] += words.size + _ENVELOPE_WORDS
                self._queues[step, sender].put(words)

    def is_ready(self, step: int, sender: int) -> bool:
        """Whether `take` would return or raise at once."""
        with self._lock:
            return step <= self._over or not self._queues[step, sender].empty()

    def take(self, step: int, sender: int, timeout: float) -> Words | None:
        """The next message, or None if none comes in time."""
        with self._lock:
            if step <= self._over:
                raise GradsightError(self._reason)
            waiting = self._queues[step, sender]
        try:
            words = waiting.get(timeout=timeout)
        except queue.Empty:
            return None
        if words is None:
            raise GradsightError(self._reason)
        with self._lock:
            if step > self._over:
                self._waiting_words[step] -= words.size + _ENVELOPE_WORDS
        return words

    def end(self, step: int, reason: str = "The step is over.") -> None:
        """Drop all mail up to `step`. Whoever still waits for some gets an error with `reason`."""
        with self._lock:
            if step <= self._over:
                return
            self._over, self._reason = step, reason
            for place in [place for place in self._queues if place[0] <= step]:
                self._queues.pop(place).put(None)
                self._waiting_words.pop(place[0], None)
