"""The pooling functions of `torch.nn.functional`, with the same signatures, values and errors.

Whatever the kernels do not serve goes to PyTorch's own function. So does bad input, which
therefore raises the exception that callers already handle. `roi_align` and `roi_pool` are
torchvision's.
"""

from poolsmith.torch._ops import arguments as _arguments
from poolsmith.torch._ops.public import public as _public
from poolsmith.torch._ops.regions import roi_align, roi_pool

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "roi_align",
    "roi_pool",
]

max_pool1d = _public("max_pool1d", _arguments.max_pool)
max_pool2d = _public("max_pool2d", _arguments.max_pool)
max_pool3d = _public("max_pool3d", _arguments.max_pool)
avg_pool1d = _public("avg_pool1d", _arguments.avg_pool_without_divisor)
avg_pool2d = _public("avg_pool2d", _arguments.avg_pool)
avg_pool3d = _public("avg_pool3d", _arguments.avg_pool)
lp_pool1d = _public("lp_pool1d", _arguments.lp_pool)
lp_pool2d = _public("lp_pool2d", _arguments.lp_pool)
lp_pool3d = _public("lp_pool3d", _arguments.lp_pool)
adaptive_max_pool1d = _public("adaptive_max_pool1d", _arguments.adaptive_max_pool)
adaptive_max_pool2d = _public("adaptive_max_pool2d", _arguments.adaptive_max_pool)
adaptive_max_pool3d = _public("adaptive_max_pool3d", _arguments.adaptive_max_pool)
adaptive_avg_pool1d = _public("adaptive_avg_pool1d", _arguments.adaptive_avg_pool)
adaptive_avg_pool2d = _public("adaptive_avg_pool2d", _arguments.adaptive_avg_pool)
adaptive_avg_pool3d = _public("adaptive_avg_pool3d", _arguments.adaptive_avg_pool)
fractional_max_pool2d = _public("fractional_max_pool2d", _arguments.fractional_max_pool)
fractional_max_pool3d = _public("fractional_max_pool3d", _arguments.fractional_max_pool)
max_unpool1d = _public("max_unpool1d", _arguments.max_unpool)
max_unpool2d = _public("max_unpool2d", _arguments.max_unpool)
max_unpool3d = _public("max_unpool3d", _arguments.max_unpool)
