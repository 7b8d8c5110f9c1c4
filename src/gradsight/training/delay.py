"""Keeping momentum SGD stable when gradients arrive late. A lone worker's updates are left exactly as they are.

On a quadratic, momentum 0.9 is stable up to rate x curvature = 3.8. One update of delay lowers that to 0.1, and
looking ahead wins back only 0.3. So a stale gradient is also weighted down, and a loud one most of all: those are
what kill a ReLU network. Adam and RMSprop divide by the gradient's size already, and get neither.
"""

from gradsight.training.settings import Settings

LOOK_AHEAD = 2  # steps for each update in flight: a little too far is stabler than exact
LOUD = 1.2  # times the usual norm
_MEMORY = 0.95


class Compensation:
    def __init__(self, settings: Settings, usual_norm: float) -> None:
        self._settings, self.usual_norm = settings, usual_norm
        self._active = settings.compensate and settings.optimizer == "sgd"

    def lead(self, rate: float, in_flight: int) -> float:
        """How far along the velocity the weights will have moved when a gradient taken now arrives."""
        momentum = self._settings.momentum
        return rate * momentum * (1 - momentum ** (LOOK_AHEAD * in_flight)) / (1 - momentum) if self._active else 0.0

    def damping(self, rate: float, staleness: int, norm: float) -> float:
        """The weight, at most 1, of a dense gradient."""
        usual = self.usual_norm or norm
        self.usual_norm = _MEMORY * usual + (1 - _MEMORY) * min(norm, 2 * usual)
        if not (self._active and staleness and norm and rate):
            return 1.0
        # The user's first rate is taken to be near the limit, so each decay leaves room for that much more delay.
        room = self._settings.lr / rate
        return min(1.0, room / (1 + staleness) * min(1.0, LOUD * self.usual_norm / norm) ** 2)
