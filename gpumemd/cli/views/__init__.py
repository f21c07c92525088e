"""What `gpumemd top` and `gpumemd incidents` show, and how they get it from a daemon."""
