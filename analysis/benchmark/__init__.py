"""Training throughput compared with PyTorch, on the same device and workload. See docs/speed.md."""
