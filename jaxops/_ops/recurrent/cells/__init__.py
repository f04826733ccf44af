"""The cells that jaxops provides: a file of equations for each, for one step of one sequence."""
