"""One time loop for every cell. `reference.py` is its specification, and the place to start."""
