"""Top-k selection, and the classification error that is defined by it."""
