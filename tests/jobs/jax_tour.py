"""JAX on the GPU: a jitted step, constants, a library call, and a loop that only kernels could end."""

import jax
import jax.numpy as jnp
import numpy as np

assert jax.default_backend() == "gpu"
large = jnp.ones((64, 1 << 20)).block_until_ready()
del large


@jax.jit
def step(weights, images):
    def loss(weights):
        features = jax.lax.conv(images, weights, (1, 1), "SAME").reshape(64, -1)
        return jnp.square(features @ features.T + np.arange(64.0)).sum()

    return weights - 0.1 * jax.grad(loss)(weights)


images = jnp.ones((4, 8, 16, 16), "bfloat16")
step(jnp.ones((8, 8, 3, 3), "bfloat16"), images).block_until_ready()
jnp.linalg.cholesky(jnp.eye(8)).block_until_ready()
start = (jnp.asarray(np.True_), jnp.zeros(8))
jax.block_until_ready(jax.lax.while_loop(lambda s: s[0], lambda s: (s[1].sum() < 9, s[1] + 1), start))
