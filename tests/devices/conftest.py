"""These tests run on four simulated devices.

The number of devices is fixed when JAX starts, so they need a pytest process of their own: `pytest tests/devices`.
A plain `pytest` does not enter this folder.
"""

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
