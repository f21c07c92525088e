"""Measures gpumemd beside nvitop-exporter, on whichever NVML is installed: `python -m benchmarks`."""
