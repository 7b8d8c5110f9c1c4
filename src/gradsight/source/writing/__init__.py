"""From the analysed program to the source of its derivative."""

from gradsight.source.writing.module import Request as Request
from gradsight.source.writing.module import write_module as write_module
