"""Pools over boxes, and their gradients. Channels lie in the vectors."""
