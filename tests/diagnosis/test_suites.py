"""Every labelled function: the first finding names the culprit, and healthy code gets none."""

import pytest

import gradsight
from tests.diagnosis.lines import points_at
from tests.suites import faults, more_faults

# A step both severs the graph and is flat; a clamp is both flat and saturated.
ALSO_FITS = {"cut": {"flat"}, "flat": {"cut", "saturated"}}


@pytest.mark.parametrize("case", faults.CASES + more_faults.CASES, ids=lambda case: case.fn.__name__)
def test_labelled_function(case):
    diagnosis = gradsight.diagnose(case.fn, case.make_input())
    assert diagnosis.ok == (case.kind is None), diagnosis
    if case.kind:
        first = diagnosis.findings[0]
        assert points_at(first, case.line_text), diagnosis
        assert first.kind in {case.kind} | ALSO_FITS.get(case.kind, set())
        assert len({(finding.file, finding.line) for finding in diagnosis.findings}) == len(diagnosis.findings)
