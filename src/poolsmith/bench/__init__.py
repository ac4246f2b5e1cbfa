"""The benchmark: suites of workloads, the peers that run them, and fair timing."""
