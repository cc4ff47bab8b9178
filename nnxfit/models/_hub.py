"""A pretrained model's files, in a local folder or on the Hugging Face Hub, and its config."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from nnxfit._base import checks, files, text
from nnxfit._base.files import PathLike
from nnxfit._types import Json
from nnxfit._weights import model_folder, tensor_files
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
    sentence_transformers sbert_ce_default_activation_function transformers.js_config unsloth_version unsloth_fixed
"""
_PLAIN = {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}, "quantization_config": None}
_LARGEST = 1e30
_SETTINGS = ("generation_config.json", "preprocessor_config.json")


class Repository:
    """A folder or a model on the Hub.

    Args:
        is_base: whether an adapter has named it. A folder then passes over the adapter's note of a revision.
    """

    def __init__(self, name: PathLike, revision: str | None = None, *, is_base: bool = False) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"name must be a model's name on the Hub or a folder, got {checks.brief(name)}.")
        if not isinstance(revision, str | None):
            raise TypeError(f"revision must be a commit, a tag or a branch, as text, got {checks.brief(revision)}.")
        self.name = os.fspath(name)
        self.commit = revision  # from the first file on, the commit itself, so that all files come from one
        self._folder: Path | None = files.local_path("name", name)
        if not self.name or not self._folder.is_dir():
            is_path = not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1
            if is_path or self._folder.exists():
                raise FileNotFoundError(f"{self.name} is not a folder. Pass the one that holds config.json.")
            self._folder = None
        elif revision is not None and not is_base:
            raise ValueError(f"{self.name} is a folder, and only a model on the Hub has revisions. Leave revision out.")
        else:
            self.commit = None
            with suppress(OSError):  # the folder may be read-only, or its writer may be doing the same
                model_folder.finish(self._folder)

    @property
    def address(self) -> str:
        """A name that finds the model from any working directory."""
        return self.name if self._folder is None else str(self._folder)

    def config(self) -> "Config":
        if (path := self.file("config.json")) is None:
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a model of Transformers or timm.")
        config = Config(self.name, files.read_json(path))
        for key, value in _PLAIN.items():
            config.require(key, value)
        return config

    def optional_config(self, name: str) -> "Config | None":
        return Config(self.name, files.read_json(path), name) if (path := self.file(name, optional=True)) else None

    def settings(self, config: "Config") -> tuple[tuple[str, str], ...]:
        """The name and the text of each file that goes with the weights, but for the tokenizer's."""
        others = filter(None, map(self.optional_config, _SETTINGS))
        return tuple((each.file, json.dumps(each.options, indent=2) + "\n") for each in (config, *others))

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

    def file(self, name: str, *, optional: bool = False) -> Path | None:
        """The file on this machine, or None if the model has no such file.

        Without a network, an `optional` file that the cache does not know of counts as missing.
        """
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        hub = checks.import_extra("huggingface_hub", extra="pretrained")
        errors = checks.import_extra("huggingface_hub.errors", extra="pretrained")
        try:
            path = Path(hub.hf_hub_download(self.name, name, revision=self.commit))
        except errors.LocalEntryNotFoundError as error:
            if optional or self._cached(name) is not None:
                return None
            raise ConnectionError(
                f"Cannot get {name} of {self.name}: it is not in the cache, and the Hugging Face Hub is out of reach "
                "or refused it. Check the name, the network and HF_HUB_OFFLINE, or pass a local folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.name} has no revision {self.commit!r} on the Hugging Face Hub.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub that you may read. Check the "
                "name, or run `hf auth login` if the model is private or gated."
            ) from error
        self.commit = path.parents[name.count("/")].name
        return path

    def _cached(self, name: str) -> object:
        """The file's path in the cache, a marker if the cache knows that there is no such file, or None."""
        if self._folder is not None:
            return None
        hub = checks.import_extra("huggingface_hub", extra="pretrained")
        return hub.try_to_load_from_cache(self.name, name, revision=self.commit)


class Config:
    """A config that notes which options were read, so that no other is passed over in silence."""

    def __init__(self, name: str, options: dict[str, Json], file: str = "config.json") -> None:
        self.name, self.options, self.file = name, options, file
        self._read = set(_HARMLESS.split())

    def get(self, key: str, default: T, *, least: int = 1) -> T:
        """An option of the default's type. Whole numbers are sizes, and others are rates or epsilons."""
        self._read.add(key)
        value = self.options.get(key)
        if value is None:
            return default
        if not _is_like(value, default, least):
            raise self.error(f"{key} is {value!r:.80}, but a value such as {default!r} is expected")
        return value

    def section(self, key: str) -> "Config":
        """The options inside an option."""
        return Config(self.name, self.get(key, dict[str, Json]()), self.file)

    def size_or_none(self, key: str, absent: int | None) -> int | None:
        """For an option whose null means something else than its absence."""
        self._read.add(key)
        return self.get(key, 1) if self.options.get(key) is not None else None if key in self.options else absent

    def positive(self, key: str, default: float | None = None) -> float:
        self._read.add(key)
        value = default if self.options.get(key) is None else self.options[key]
        if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < _LARGEST:
            raise self.error(f"{key} is {value!r:.80}, but a positive number is expected")
        return value

    def choice(self, key: str, default: T, choices: Collection[T]) -> T:
        self._read.add(key)
        value = default if self.options.get(key) is None else self.options[key]
        if value not in list(choices):
            raise self.error(f"{key} is {value!r:.80}, and nnxfit supports only {', '.join(map(repr, choices))}")
        return value

    def require(self, key: str, value: Json) -> None:
        self.choice(key, value, [value])

    def ignore(self, harmless: str) -> None:
        self._read.update(harmless.split())

    def unread(self) -> list[str]:
        return [k for k, v in self.options.items() if k not in self._read and k[:1] != "_" and v is not None]

    def finish(self, harmless: str) -> None:
        self.ignore(harmless)
        if unknown := self.unread():
            raise self.error(
                f"nnxfit does not know {text.some(unknown, 12)}, which may change what the model computes. If you are "
                "sure that it does not, copy the model to a folder and delete that from config.json"
            )

    def error(self, problem: str) -> ValueError:
        return ValueError(f"Cannot build {self.name} from its {self.file}: {text.printable(problem)}.")


def _is_like(value: Json, default: Json, least: int = 1) -> bool:
    if isinstance(default, list):
        return isinstance(value, list) and bool(value) and all(_is_like(each, default[0]) for each in value)
    if isinstance(default, float):
        return type(value) in (int, float) and 0 <= value <= 1
    return type(value) is type(default) and (type(value) is not int or least <= value < 2**31)
