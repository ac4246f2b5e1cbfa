"""Seeded boxes, the awkward kinds among them."""

import numpy as np


def random_boxes(rng, count, shape, scale=1.0, inverted=True):
    """Rows of (image, x1, y1, x2, y2): plain, on whole or half cells, empty, inverted, outside."""
    sides = np.array(shape[:1:-1])
    starts, lengths = rng.uniform(-0.2, 1, (count, 2)) * sides, rng.random((count, 2)) * sides
    kinds = rng.integers(0, 8, count)
    lengths[kinds == 0] = 0
    lengths[kinds == 1] *= rng.choice([-1, 1], (np.sum(kinds == 1), 2)) if inverted else 1
    starts[kinds == 2] += rng.choice([-3, 3]) * sides
    starts[kinds == 3], lengths[kinds == 3] = -2 * sides, 5 * sides
    corners = np.hstack([starts, starts + lengths])
    corners[kinds == 4] = np.round(2 * corners[kinds == 4]) / 2
    return np.column_stack([rng.integers(0, shape[0], count), corners / scale]).astype(np.float32)
