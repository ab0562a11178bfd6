"""What the benchmarks share: workloads, HTTP clients, a local server and reports."""
