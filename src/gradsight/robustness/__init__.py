"""The audit: locate what masks a classifier's gradient, repair it, attack, and verify."""

from gradsight.robustness.api import audit, load_result
from gradsight.robustness.result import AuditResult

__all__ = ["AuditResult", "audit", "load_result"]
