"""Find where a gradient breaks, and repair it."""

from gradsight.diagnosis.diagnose import Diagnosis, diagnose
from gradsight.diagnosis.finding import Finding
from gradsight.diagnosis.repair import repair

__all__ = ["Diagnosis", "Finding", "diagnose", "repair"]
