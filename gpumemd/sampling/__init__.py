"""All that reads the machine: NVML, in processes of its own, and /proc."""
