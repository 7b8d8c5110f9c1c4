"""The record of an intercepted PyTorch call, and the source line that made it."""

from gradsight.intercept.call import Call, map_tensors, tensors_in
from gradsight.intercept.site import Site, current_site

__all__ = ["Call", "Site", "current_site", "map_tensors", "tensors_in"]
