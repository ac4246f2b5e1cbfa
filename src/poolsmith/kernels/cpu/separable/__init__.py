"""The kernel that reduces windows: every forward pool, and the gradient of every sum."""
