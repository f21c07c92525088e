"""`gpumemd run`: runs a command as if we were not there, and sums up its memory."""
