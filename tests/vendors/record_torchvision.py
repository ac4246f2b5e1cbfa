"""Print torchvision's values and gradients for seeded boxes, as lines of JSON."""

import json

import numpy as np

from tests.vendors.boxes import random_boxes


def cases(count):
    import torch
    import torchvision

    for seed in range(count):
        rng = np.random.default_rng(seed)
        name, dtype = ("roi_pool", "roi_align")[seed % 3 > 0], ("float32", "float64")[seed % 4 == 3]
        shape, scale = (2, 2, *rng.integers(1, 9, 2).tolist()), float(rng.choice([1, 0.25, 0.3]))
        given = {"output_size": rng.integers(1, 4, 2).tolist(), "spatial_scale": scale}
        if name == "roi_align":
            given |= {"sampling_ratio": int(rng.choice([-1, 0, 1, 2, 3])), "aligned": seed % 3 == 1}
        # An inverted box gives torchvision a grid of negative size, which it fails to allocate.
        inverted = not given.get("aligned") or given["sampling_ratio"] > 0
        boxes = random_boxes(rng, 8, shape, scale, inverted).astype(dtype)
        x = rng.integers(-9, 9, shape).astype(dtype)
        if name == "roi_pool":
            x[rng.random(shape) < 0.3] = rng.choice([np.nan, -np.inf, np.inf])
        leaf = torch.from_numpy(x).requires_grad_()
        y = getattr(torchvision.ops, name)(leaf, torch.from_numpy(boxes), **given)
        grad = torch.from_numpy(rng.integers(-4, 5, y.shape).astype(dtype))
        (dx,) = torch.autograd.grad(y, leaf, grad)
        arrays = {"x": x, "boxes": boxes, "y": y, "grad": grad, "dx": dx}
        lists = {key: array.tolist() for key, array in arrays.items()}
        yield {"name": name, "attributes": given, "dtype": dtype, **lists}


if __name__ == "__main__":
    for case in cases(24):
        print(json.dumps(case, separators=(",", ":")))
