"""gpumemd shows where GPU memory goes."""

__version__ = "0.1.0"
