import json

import numpy as np
from helpers import ConvNet, bare_fit, blobs, python

import nnxfit


def test_a_process_without_flax_runs_the_file_at_any_batch_size():
    x, y = blobs()
    model = bare_fit(ConvNet(), (x, y), num_epochs=2).model
    nnxfit.export(model, "out/model.jax", x[:4].astype(np.float64))
    np.save("x.npy", x)
    script = """
import json, pathlib, sys
sys.modules["flax"] = sys.modules["nnxfit"] = None
import jax, numpy as np
model = jax.export.deserialize(pathlib.Path("out/model.jax").read_bytes())
print(json.dumps([model.call(np.load("x.npy")[:n]).tolist() for n in (1, 50)]))
"""
    assert not model.rest.dropout.deterministic
    model.eval()
    for outputs in json.loads(python("-c", script)):
        np.testing.assert_allclose(outputs, model(x[: len(outputs)]), atol=1e-6)
