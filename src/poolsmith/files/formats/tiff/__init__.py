"""TIFFs that are not maps: scans, stacks, and the files of ImageJ and OME."""
