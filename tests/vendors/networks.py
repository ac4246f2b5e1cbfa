"""The parts of well-known networks whose pools trouble an NPU, as PyTorch exports them."""

import io
import warnings
from functools import partial

import onnx
import torch
import torch.nn.functional as F
from torch import nn


class PoolFormerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Conv2d(3, 64, 7, 4, 2), nn.BatchNorm2d(64)
        self.mlp = nn.Sequential(nn.Conv2d(64, 256, 1), nn.GELU(), nn.Conv2d(256, 64, 1))

    def forward(self, x):
        x = self.embed(x)
        y = self.norm(x)
        x = x + F.avg_pool2d(y, 3, 1, 1, count_include_pad=False) - y
        return x + self.mlp(x)


class Pyramid(nn.Module):
    """Each pool is convolved and enlarged again, and all are joined."""

    def __init__(self, pools):
        super().__init__()
        self.stem, self.pools = nn.Conv2d(8, 64, 1), nn.ModuleList(pools)
        self.convs = nn.ModuleList(nn.Conv2d(64, 16, 1) for _ in pools)
        self.head = nn.Conv2d(64 + 16 * len(pools), 16, 1)

    def forward(self, x):
        x = self.stem(x).relu()
        size = [int(length) for length in x.shape[2:]]
        pairs = zip(self.pools, self.convs, strict=True)
        levels = [F.interpolate(conv(pool(x)), size, mode="bilinear") for pool, conv in pairs]
        return self.head(torch.cat([x, *levels], 1))


class Cbam(nn.Module):
    """Without its maximum over the channels, which is no pool and runs on the CPU."""

    def __init__(self):
        super().__init__()
        self.stem, self.spatial = nn.Conv2d(8, 64, 1), nn.Conv2d(1, 1, 7, padding=3)
        self.mlp = nn.Sequential(nn.Conv2d(64, 8, 1), nn.ReLU(), nn.Conv2d(8, 64, 1))

    def forward(self, x):
        x = self.stem(x)
        mean, peak = x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        x = x * (self.mlp(mean) + self.mlp(peak)).sigmoid()
        return x * self.spatial(x.mean(1, keepdim=True)).sigmoid()


def _audio():
    stages = [(nn.Conv1d(c, 32, 9, padding=4), nn.ReLU(), nn.MaxPool1d(4)) for c in (1, 32, 32)]
    # The compiler would reshape an output that is not 4-D on the CPU.
    head = (nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10), nn.Unflatten(1, (10, 1, 1)))
    return nn.Sequential(*(layer for stage in stages for layer in stage), *head)


def _ddrnet():
    pools = [nn.AvgPool2d(2 * stride + 1, stride, stride) for stride in (2, 4, 8)]
    return Pyramid([*pools, nn.AdaptiveAvgPool2d(1)])


def _psp():
    return Pyramid([nn.AdaptiveAvgPool2d(bins) for bins in (1, 2, 3, 6)])


def _spp():
    return Pyramid([nn.MaxPool2d(kernel, 1, kernel // 2) for kernel in (5, 9, 13)])


def _exported(make, shape):
    torch.manual_seed(0)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            make().eval(), (torch.zeros(shape),), file, dynamo=False, opset_version=17
        )
    return onnx.load_from_string(file.getvalue())


NETWORKS = {
    "PoolFormer": partial(_exported, PoolFormerBlock, (1, 3, 224, 224)),
    "DDRNet's pyramid": partial(_exported, _ddrnet, (1, 8, 16, 32)),
    "PSP head, 60x60": partial(_exported, _psp, (1, 8, 60, 60)),
    "PSP head, 90x90": partial(_exported, _psp, (1, 8, 90, 90)),
    "YOLO's SPP": partial(_exported, _spp, (1, 8, 20, 20)),
    "CBAM": partial(_exported, Cbam, (1, 8, 56, 56)),
    "audio, 16,000 samples": partial(_exported, _audio, (1, 1, 16000)),
}
