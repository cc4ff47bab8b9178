"""A variational autoencoder: no labels, and a KL weight that follows the clock."""

import common
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnxfit import Best, Callback, evaluate, fit, gradient_step
from nnxfit.models import MLP

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=10)
args = flags.parse_args()
train, validation, test = (split["image"] for split in common.load_with_validation(args))
LATENTS = 16


def objective(model, images, clock):
    mean, log_variance = jnp.split(model.encoder(images), 2, axis=-1)
    latents = mean + jnp.exp(log_variance / 2) * jax.random.normal(clock.key, mean.shape)
    pixels = images.reshape(len(images), -1) / 255
    reconstruction = optax.sigmoid_binary_cross_entropy(model.decoder(latents), pixels).sum(-1)
    kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1) / 2
    weight = jnp.minimum(3 * clock.progress, 1)  # reaches 1 a third of the way through
    return reconstruction + weight * kl, {"elbo": -reconstruction - kl, "kl": kl}


def log_samples(run):
    latents = jax.random.normal(jax.random.key(0), (25, LATENTS))
    run.log(samples=nnx.sigmoid(run.model.decoder(latents)).reshape(-1, 28, 28, 1))


rngs = nnx.Rngs(0)
model = nnx.Dict(encoder=MLP((784, 256, 2 * LATENTS), rngs=rngs), decoder=MLP((LATENTS, 256, 784), rngs=rngs))
fit(
    model,
    train,
    validation,
    num_epochs=args.epochs,
    log_name="vae",
    train_step=gradient_step(objective),
    best=Best("elbo"),
    callbacks=[Callback(log_samples, every=1)],
    restore_best=True,
)
print(f"test ELBO {evaluate(model, test, objective)['elbo']:.1f}")
