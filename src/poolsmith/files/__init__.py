"""Arrays on disk: .npy files, images and Zarr stores, pooled from one to another."""

from poolsmith.files.job import Job, run

__all__ = ["Job", "run"]
