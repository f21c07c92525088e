# Laid over compose.yaml, this plays a simulated node, with no GPU.
name: gpumemd-demo  # Volumes of its own keep made-up figures out of the real record.

services:
  gpumemd:
    command: [serve, --demo, --idle-after=1m]
    tmpfs: [/tmp]
    deploy: !reset null
