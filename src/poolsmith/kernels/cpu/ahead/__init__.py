"""Pools as C functions, built ahead of time."""
