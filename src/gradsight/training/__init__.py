"""Asynchronous training, its guard and its stress test."""

from gradsight.training.checkpoint import load_trained
from gradsight.training.coordinator import Event
from gradsight.training.epochs import Progress
from gradsight.training.logs import Epoch
from gradsight.training.stressing.result import StressResult
from gradsight.training.stressing.trials import stress
from gradsight.training.trainer import TrainResult, train

__all__ = [
    "Epoch",
    "Event",
    "Progress",
    "StressResult",
    "TrainResult",
    "load_trained",
    "stress",
    "train",
]
