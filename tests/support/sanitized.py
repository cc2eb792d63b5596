"""A pytest plugin for `make sanitize`, which keeps weights and caches where it can watch them."""

import numpy as np

from bedplate_cpu import pages

pages.map_pages = lambda size_bytes, purpose: np.zeros(size_bytes, np.uint8)
pages.Slabs.take = lambda self, size_bytes: np.zeros(size_bytes, np.uint8)
