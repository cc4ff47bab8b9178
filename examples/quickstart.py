"""Trains on scikit-learn's digits, loads the model that did best on a validation set, and tests it."""

import optax
from flax import nnx
from sklearn.datasets import load_digits

from nnxfit import evaluate, fit, load_ckpt, lr_schedule, predict
from nnxfit.data import Batches, split
from nnxfit.models import MLP

x, y = load_digits(return_X_y=True)
rest, test = split((x / 16, y), 0.2, seed=0)
train, validation = split(rest, 0.15, seed=0)
batches = Batches(train, 50)

model = MLP((64, 128, 10), rngs=nnx.Rngs(0))
schedule = lr_schedule(lr=1e-2, steps_per_epoch=len(batches), epochs=10, warmup=3)
optimizer = nnx.Optimizer(model, optax.nadam(schedule), wrt=nnx.Param)
print('The scores under "test/" are those of the validation set.')
fit(model, batches, validation, optimizer, num_epochs=10, hparams={"lr": 1e-2}, log_name="digits")

model = load_ckpt(model, "./checkpoints")
print(f"test accuracy {evaluate(model, test)['accuracy']:.4f}")
print("predicted", predict(model, test[0][:12]).argmax(-1))
print("true     ", test[1][:12])
