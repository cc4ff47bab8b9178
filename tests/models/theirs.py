"""Tiny random models of Transformers, and comparisons with them."""

import numpy as np
import pytest
from flax import nnx

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((2, 37, 48, 3), np.float32)
TEXT = {"input_ids": RANDOM.integers(1, 30, (2, 7)), "attention_mask": np.int64(np.arange(7) < [[7], [4]])}
TEXT["input_ids"] *= TEXT["attention_mask"]
PAIRS = TEXT | {"token_type_ids": RANDOM.integers(2, size=(2, 7))}
GPT2 = {"vocab_size": 30, "n_embd": 8, "n_head": 2, "n_layer": 2, "bos_token_id": 1, "eos_token_id": 1}
BERT = {"vocab_size": 30, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
LLAMA = BERT | {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
DISTILBERT = {"vocab_size": 30, "dim": 8, "n_heads": 2, "n_layers": 2, "hidden_dim": 12}
ROBERTA = BERT | {"pad_token_id": 0, "max_position_embeddings": 9}
DINO = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 3, "image_size": 20, "patch_size": 4}
VIT = DINO | {"intermediate_size": 12}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 3], "num_labels": 3}
call = nnx.jit(lambda model, inputs: model(**inputs))


def saved(kind, **config):
    """With all weights random: Transformers starts biases and statistics at values that hide mistakes."""
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    for name, array in model.state_dict().items():
        if array.is_floating_point():
            array.copy_(torch.rand(array.shape) + 0.5 if "running_var" in name else torch.randn(array.shape) * 0.4)
    model.save_pretrained("tiny", max_shard_size="8KB")
    return model


def outputs_of(theirs, inputs):
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    with torch.no_grad():
        if "images" in inputs:
            tensors = {"pixel_values": tensors["images"].permute(0, 3, 1, 2)}
            tensors |= {"interpolate_pos_encoding": True} if theirs.config.model_type == "vit" else {}
        return theirs(**tensors)[0].numpy()


def assert_equal(ours, theirs, inputs, tolerance=1e-4):
    """Outputs for padding are not compared."""
    found, expected = np.asarray(call(ours, inputs)), outputs_of(theirs, inputs)
    assert found.shape == expected.shape
    real = inputs["attention_mask"] == 1 if found.ndim == 3 and "attention_mask" in inputs else ...
    np.testing.assert_allclose(found[real], expected[real], atol=tolerance, rtol=0)


def loaded_whole(folder, kind=None, **options):
    """Transformers gives random values to what it does not find, with no error."""
    kind = kind or transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, found = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model
