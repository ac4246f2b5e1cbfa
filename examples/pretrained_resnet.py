"""Classify photographs with microsoft/resnet-50, before and after `accelerate`.

    pip install transformers scikit-image
    python examples/pretrained_resnet.py [IMAGE...]

The weights (100 MB) come from the Hugging Face hub. Without arguments, three of scikit-image's
sample photographs are used. The exit status is 1 if a prediction changes.
"""

import copy
import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import ResNetForImageClassification

from poolsmith.bench.timing import Effort, race
from poolsmith.torch import accelerate

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def photographs(paths: list[str]) -> dict[str, Image.Image]:
    if paths:
        return {path: Image.open(path) for path in paths}
    from skimage import data

    return {name: Image.fromarray(getattr(data, name)()) for name in ("cat", "coffee", "rocket")}


def normalised(image: Image.Image) -> torch.Tensor:
    centre = ImageOps.crop(ImageOps.fit(image.convert("RGB"), (256, 256)), 16)
    pixels = (np.asarray(centre) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return torch.from_numpy(pixels).float().permute(2, 0, 1).contiguous()


def report(part: str, before: torch.nn.Module, after: torch.nn.Module, x: torch.Tensor) -> None:
    times = race({"before": lambda: before(x), "after": lambda: after(x)}, Effort())
    listed = ", ".join(f"{seconds * 1000:.2f} ms {name}" for name, seconds in times.items())
    print(f"{part}, on {torch.get_num_threads()} thread(s): {listed}")


@torch.inference_mode()
def compare(before: torch.nn.Module, after: torch.nn.Module, paths: list[str]) -> bool:
    images = photographs(paths)
    batch = torch.stack([normalised(image) for image in images.values()])
    old, new = before(batch).logits, after(batch).logits
    for name, *rows in zip(images, old, new, strict=True):
        labels = [before.config.id2label[int(row.argmax())].split(",")[0] for row in rows]
        print(f"{name}: {labels[0]} before, {labels[1]} after")
    equal = torch.equal(old.argmax(1), new.argmax(1))
    print(f"predictions equal: {equal}; largest change of a logit: {(old - new).abs().max():.1e}")

    report("whole model", before, after, batch)
    stems = [model.resnet.embedder for model in (before, after)]
    report("its max pool", *(stem.pooler for stem in stems), stems[0].embedder(batch))
    return equal


if __name__ == "__main__":
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    sys.exit(0 if compare(model, accelerate(copy.deepcopy(model)), sys.argv[1:]) else 1)
