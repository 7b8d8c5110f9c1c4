"""Find where a gradient breaks, and repair it."""

from gradsight.diagnosis.diagnosing import Diagnosis, diagnose
from gradsight.diagnosis.finding import Finding
from gradsight.diagnosis.repairing import repair

__all__ = ["Diagnosis", "Finding", "diagnose", "repair"]
