"""Gradients and unpooling: gathers for short windows, and a scatter for the rest."""
