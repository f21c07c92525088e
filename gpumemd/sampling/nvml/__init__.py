"""The only way into NVML. It is imported in sampler processes alone."""
