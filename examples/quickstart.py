"""Trains on scikit-learn's digits, loads the best model back, and predicts."""

import optax
from flax import nnx
from sklearn.datasets import load_digits

from nnxfit import fit, load_ckpt, lr_schedule, predict
from nnxfit.data import Batches
from nnxfit.models import MLP

x, y = load_digits(return_X_y=True)
train_ds, test_ds = Batches((x[:1500] / 16, y[:1500]), 50), (x[1500:] / 16, y[1500:])

model = MLP((64, 128, 10), rngs=nnx.Rngs(0))
schedule = lr_schedule(lr=1e-2, steps_per_epoch=len(train_ds), epochs=10, warmup=3)
optimizer = nnx.Optimizer(model, optax.nadam(schedule), wrt=nnx.Param)
fit(model, train_ds, test_ds, optimizer, num_epochs=10, hparams={"lr": 1e-2}, log_name="digits")

model = load_ckpt(model, "./checkpoints")
print("predicted", predict(model, test_ds[0][:12]).argmax(-1))
print("true     ", test_ds[1][:12])
