"""Further faulty gradients and healthy look-alikes, in the format of faults.py. Labels are model-labelled."""

import sys
from pathlib import Path

# This file may be loaded by its path, from outside the `tests` package.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.suites.functions import broken_links, everyday, healthy, lost_values, research, untrue

CASES = [*broken_links.CASES, *lost_values.CASES, *untrue.CASES, *healthy.CASES, *everyday.CASES, *research.CASES]
