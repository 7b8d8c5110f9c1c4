"""Find where a gradient breaks, and repair it."""

from gradsight.diagnosis.diagnose import Diagnosis, diagnose
from gradsight.diagnosis.finding import Finding

__all__ = ["Diagnosis", "Finding", "diagnose"]
