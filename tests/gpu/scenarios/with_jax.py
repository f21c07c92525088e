import jax
import jax.numpy as jnp
import settings

args = settings.parse()
settings.limit_jax()
BATCH = (400_000 if args.mistake == "batch" else 32_768) // args.divide_batch


def predict(weights, inputs):
    for layer in weights:
        inputs = jax.nn.gelu(inputs @ layer)
    return inputs


@jax.jit
def step(weights, inputs):
    gradients = jax.grad(lambda weights: jnp.mean(predict(weights, inputs) ** 2))(weights)
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)


def train():
    weights, history = [jnp.eye(512) for _ in range(6)], []
    inputs = jnp.ones((BATCH, 512))
    for _ in range(60 if args.mistake == "outputs" else 3):
        weights = jax.block_until_ready(step(weights, inputs))
        if args.mistake == "outputs":
            outputs = jax.jit(predict)(weights, inputs).block_until_ready()
            history.append(float(outputs.mean()) if args.fix else outputs)


train()
