"""A small typed layer over LLVM, so that a kernel reads like its algorithm."""
