"""The `torch.ops.poolsmith` operators, for CPU and CUDA tensors alike."""
