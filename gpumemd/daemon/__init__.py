"""The loop: supervises the samplers, serves the clients, and keeps the records."""
