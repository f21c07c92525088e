"""Feeds the engine from the host, and watches one tree of processes for `run` and the library."""
