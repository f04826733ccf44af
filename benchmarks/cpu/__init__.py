"""The CPU benchmarks. Importing this package keeps JAX off any GPU."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
