"""Dense layers: `batch_fc`, activations, per-channel slopes and biases, and cosine similarity."""
