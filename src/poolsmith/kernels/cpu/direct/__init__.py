"""The kernel that hands each window's taps to a combiner: the general path under the fast ones."""
