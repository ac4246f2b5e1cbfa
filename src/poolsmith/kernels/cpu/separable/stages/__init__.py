"""The ways to reduce one or two axes of a tile. Each file holds a stage and its policy."""
