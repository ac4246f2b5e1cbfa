"""Arrays on disk, pooled from one file to another: `run` and `pyramid`, over `formats`."""
