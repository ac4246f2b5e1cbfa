"""From a kernel's source to a running call: compiling, loading, threads and memory."""
