"""The framework-free description of pooling, which everything else reads."""
