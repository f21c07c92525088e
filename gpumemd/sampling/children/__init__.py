"""The sampler processes as their parents see them: their start, channel and end."""
