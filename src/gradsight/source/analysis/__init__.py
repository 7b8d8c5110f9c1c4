"""What each variable may be, what it may share memory with, and whether a derivative flows through it."""

from gradsight.source.analysis.facts import Facts as Facts
from gradsight.source.analysis.flow import analyse as analyse
