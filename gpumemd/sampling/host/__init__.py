"""Reads the host: /proc, cgroups and trees of processes."""
