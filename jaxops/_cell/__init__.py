"""From a cell in plain JAX to a graph of vector operations. Start reading at `graph.py`."""
