"""A pretrained model's files, in a local folder or on the Hugging Face Hub, and its config."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from nnxfit._base import checks, files, text
from nnxfit._base.files import PathLike
from nnxfit._types import Json
from nnxfit._weights import tensor_files
from nnxfit._weights.tensor_files import TensorFiles

T = TypeVar("T")

# Options that describe where a model came from, or how to train it, decode from it or format its outputs.
_HARMLESS = """
    architectures model_type transformers_version dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss
    id2label label2id num_labels problem_type finetuning_task task_specific_params prefix tokenizer_class language
    total_flos initializer_range gradient_checkpointing use_cache chunk_size_feed_forward attn_implementation
    return_dict return_dict_in_generate output_attentions output_hidden_states output_past output_scores
    bos_token_id eos_token_id eos_token_ids pad_token_id sep_token_id cls_token_id mask_token_id unk_token_id
    decoder_start_token_id forced_bos_token_id forced_eos_token_id bad_words_ids suppress_tokens begin_suppress_tokens
    do_sample early_stopping max_length min_length num_beams num_beam_groups num_return_sequences temperature top_k
    top_p typical_p diversity_penalty length_penalty repetition_penalty no_repeat_ngram_size remove_invalid_values
    encoder_no_repeat_ngram_size exponential_decay_length_penalty tie_word_embeddings tie_encoder_decoder
    sentence_transformers sbert_ce_default_activation_function
"""
_PLAIN = {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}, "quantization_config": None}


class Repository:
    def __init__(self, name: PathLike) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"name must be a model's name on the Hub or a folder, got {checks.brief(name)}.")
        self.name = os.fspath(name)
        self._revision: str | None = None
        self._folder: Path | None = files.local_path("name", name)
        if not self._folder.is_dir():
            is_path = not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1
            if is_path or self._folder.exists():
                raise FileNotFoundError(f"{self.name} is not a folder. Pass the one that holds config.json.")
            self._folder = None

    def config(self) -> "Config":
        if (path := self.file("config.json")) is None:
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a model of Transformers or timm.")
        if self._folder is None:
            self._revision = path.parent.name  # so that all files come from one commit
        return Config(self.name, files.read_json(path))

    def weights(self) -> TensorFiles:
        whole, split = "model" + tensor_files.SUFFIX, "model" + tensor_files.INDEX_SUFFIX
        # Without a network, the Hub cannot say that a split model has no whole file.
        if not isinstance(self._cached(split), str) and (path := self.file(whole)):
            return TensorFiles(path)
        if index := self.file(split):
            for part in tensor_files.parts(index):
                self.file(part)
            return TensorFiles(index)
        raise FileNotFoundError(
            f"{self.name} has no model.safetensors. nnxfit never reads pickles such as pytorch_model.bin, because they "
            "can run code. If you trust it, load it in Transformers, call save_pretrained(folder), and pass the folder."
        )

    def file(self, name: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        hub = checks.import_extra("huggingface_hub", extra="pretrained")
        errors = checks.import_extra("huggingface_hub.errors", extra="pretrained")
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            if self._cached(name) is not None:
                return None
            raise ConnectionError(
                f"Cannot get {name} of {self.name}: it is not in the cache, and the Hugging Face Hub is out of reach "
                "or refused it. Check the name, the network and HF_HUB_OFFLINE, or pass a local folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub that you may read. Check the "
                "name, or run `hf auth login` if the model is private or gated."
            ) from error

    def _cached(self, name: str) -> object:
        """The file's path in the cache, a marker if the cache knows that there is no such file, or None."""
        if self._folder is not None:
            return None
        hub = checks.import_extra("huggingface_hub", extra="pretrained")
        return hub.try_to_load_from_cache(self.name, name, revision=self._revision)


class Config:
    """A config.json that notes which options were read, so that no other is passed over in silence."""

    def __init__(self, name: str, options: dict[str, Json]) -> None:
        self.name, self.options = name, options
        self._read = set(_HARMLESS.split())
        for key, value in _PLAIN.items():
            self.require(key, value)

    def get(self, key: str, default: T) -> T:
        """An option of the default's type. Whole numbers are sizes, and others are rates or epsilons."""
        self._read.add(key)
        value = default if self.options.get(key) is None else self.options[key]
        if not _is_like(value, default):
            raise self.error(f"{key} is {value!r:.80}, but a value such as {default!r} is expected")
        return value

    def choice(self, key: str, default: T, choices: Collection[T]) -> T:
        self._read.add(key)
        value = default if self.options.get(key) is None else self.options[key]
        if value not in list(choices):
            raise self.error(f"{key} is {value!r:.80}, and nnxfit supports only {', '.join(map(repr, choices))}")
        return value

    def require(self, key: str, value: Json) -> None:
        self.choice(key, value, [value])

    def finish(self, harmless: str) -> None:
        known = self._read | set(harmless.split())
        if unknown := [k for k, v in self.options.items() if k not in known and k[:1] != "_" and v is not None]:
            raise self.error(
                f"nnxfit does not know {text.some(unknown, 12)}, which may change what the model computes. If you are "
                "sure that it does not, copy the model to a folder and delete that from config.json"
            )

    def error(self, problem: str) -> ValueError:
        return ValueError(f"Cannot build {self.name} from its config.json: {problem}.")


def _is_like(value: Json, default: Json) -> bool:
    if isinstance(default, list):
        return isinstance(value, list) and bool(value) and all(_is_like(each, default[0]) for each in value)
    if isinstance(default, float):
        return type(value) in (int, float) and 0 <= value <= 1
    return type(value) is type(default) and (type(value) is not int or 0 < value < 2**31)
