"""A GAN with two optimizers, which learns to draw points from a ring."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

from nnxfit import Callback, Period, fit, gradient_step
from nnxfit.models import MLP

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--steps", type=int, default=6000)
args = flags.parse_args()
RADIUS, NOISE = 2.0, 8

angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 128 * 100)
points = RADIUS * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def fake(model, key, count):
    return model.generator(jax.random.normal(key, (count, NOISE)))


@gradient_step
def critic_step(model, real, clock):
    loss = nnx.softplus(-model.critic(real)) + nnx.softplus(model.critic(fake(model, clock.key, len(real))))
    # A penalty on the critic's slope at real points keeps the generator from settling on an arc of the ring.
    slopes = jax.grad(lambda points: model.critic(points).sum())(real)
    return loss.mean() + 0.1 * (slopes**2).sum(-1).mean()


@gradient_step
def generator_step(model, real, clock):
    return nnx.softplus(-model.critic(fake(model, jax.random.fold_in(clock.key, 1), len(real))))


def train_step(model, optimizers, real, clock):
    return {
        "critic": critic_step(model, optimizers["critic"], real, clock),
        "generator": generator_step(model, optimizers["generator"], real, clock),
    }


def measure(run):
    drawn = np.asarray(fake(run.model, jax.random.key(0), 2000))
    sectors = np.histogram(np.arctan2(*drawn.T), bins=16, range=(-np.pi, np.pi))[0]
    run.log(distance=np.abs(np.hypot(*drawn.T) - RADIUS).mean(), coverage=(sectors > 20).mean())


rngs = nnx.Rngs(0)
model = nnx.Dict(generator=MLP((NOISE, 64, 64, 2), rngs=rngs), critic=MLP((2, 64, 64, 1), rngs=rngs))
optimizers = {
    part: nnx.Optimizer(
        model,
        optax.adam(optax.cosine_decay_schedule(rate, args.steps), b1=0.5),
        wrt=nnx.All(nnx.Param, nnx.PathContains(part)),
    )
    for part, rate in (("generator", 5e-4), ("critic", 2e-3))
}
run = fit(
    model,
    points,
    None,
    optimizers,
    log_name="gan",
    train_step=train_step,
    until=Period(steps=args.steps),
    callbacks=[Callback(measure, every=Period(steps=500))],
)
print(f"distance from the ring {run.metrics['distance']:.3f}, part of it covered {run.metrics['coverage']:.2f}")
