"""Hand a `Step` to the GPU kernel. `loop.py` and `steps.py` import Pallas, so load them late."""
