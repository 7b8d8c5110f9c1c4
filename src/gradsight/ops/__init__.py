"""Canonical operations and their traits: one vocabulary for every array library. Imports none of them but NumPy."""

from gradsight.ops.elementwise import *  # noqa: F403
from gradsight.ops.op import Array as Array
from gradsight.ops.op import Op as Op
from gradsight.ops.op import Trait as Trait
from gradsight.ops.op import named as named
