"""The `torch.compile` backend, and its rewrites of a captured graph."""
