"""Helpers for checking which line a finding names."""

import linecache


def line_of(finding):
    return linecache.getline(finding.file, finding.line)


def points_at(finding, snippets):
    return any(snippet in line_of(finding) for snippet in snippets)
