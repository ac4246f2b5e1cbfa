"""Arrays on disk, and writes that never leave half a file."""
