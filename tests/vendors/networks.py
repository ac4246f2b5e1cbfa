"""The parts of well-known networks whose pools trouble an NPU, exported by default."""

import logging
import warnings
from functools import partial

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


class CbamBlock(nn.Module):
    """A residual block, with attention to its channels and then to its cells."""

    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(
            *_convolved(channels, channels), *_convolved(channels, channels)[:2]
        )
        narrow = channels // 8
        self.mlp = nn.Sequential(
            nn.Conv2d(channels, narrow, 1), nn.ReLU(), nn.Conv2d(narrow, channels, 1)
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x):
        y = self.body(x)
        mean, peak = F.adaptive_avg_pool2d(y, 1), y.amax((2, 3), keepdim=True)
        y = y * (self.mlp(mean) + self.mlp(peak)).sigmoid()
        both = torch.cat([y.mean(1, keepdim=True), y.max(1, keepdim=True)[0]], 1)
        return (x + y * self.spatial(both).sigmoid()).relu()


def _convolved(channels, into, stride=1):
    return nn.Conv2d(channels, into, 3, stride, 1), nn.BatchNorm2d(into), nn.ReLU()


def _resnet():
    stem = (*_convolved(3, 64, 2), nn.MaxPool2d(3, 2, 1), CbamBlock(64))
    stages = [(*_convolved(c, 2 * c, 2), CbamBlock(2 * c)) for c in (64, 128)]
    # With 1000 classes, Rockchip's compiler puts a reshape of the quantised Linear on the CPU.
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 1024))
    return nn.Sequential(*stem, *(layer for stage in stages for layer in stage), *head)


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
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.onnx.export(make().eval(), (torch.zeros(shape),), verbose=False).model_proto


NETWORKS = {
    "PoolFormer": partial(_exported, PoolFormerBlock, (1, 3, 224, 224)),
    "DDRNet's pyramid": partial(_exported, _ddrnet, (1, 8, 16, 32)),
    "PSP head, 60x60": partial(_exported, _psp, (1, 8, 60, 60)),
    "PSP head, 90x90": partial(_exported, _psp, (1, 8, 90, 90)),
    "YOLO's SPP": partial(_exported, _spp, (1, 8, 20, 20)),
    "ResNet with CBAM": partial(_exported, _resnet, (1, 3, 224, 224)),
    "audio, 16,000 samples": partial(_exported, _audio, (1, 1, 16000)),
}
