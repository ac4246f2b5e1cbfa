"""`poolsmith pyramid`: a file as a multiscale OME-Zarr or a cloud-optimised GeoTIFF."""
