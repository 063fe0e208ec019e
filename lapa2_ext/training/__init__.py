"""One training loop, and the losses of what trains on it."""
