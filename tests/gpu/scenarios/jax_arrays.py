"""Keeps arrays until JAX's pool is full."""

import jax.numpy as jnp
import settings

settings.wait_for_turn()
arrays = []
while True:
    arrays.append(jnp.ones((1 << 15, 1 << 14)).block_until_ready())
