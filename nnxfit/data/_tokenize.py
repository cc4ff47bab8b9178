"""From conversations and texts to tokens, with labels on what the model is to learn."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nnxfit._base import checks, text
from nnxfit._base.task import PADDING
from nnxfit._compat.classes import instance_of
from nnxfit._types import Data, Node, RawItem
from nnxfit.data._examples import refuse_splits
from nnxfit.data._fields import ANSWER_MASKS, MASK, TOKENS, WEIGHTS

Message = dict[str, RawItem]
Example = Mapping[str, RawItem]

# Each form's fields, in the order in which the forms are looked for, and the fields that may go with it.
_FORMS = {
    (TOKENS,): {MASK, "labels", *ANSWER_MASKS},
    ("prompt", "completion"): {"tools", "chat_template_kwargs"},
    ("messages",): {"tools", "chat_template_kwargs"},
    ("text",): set(),
}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_STAND_IN = "\ue000\ue001"  # an answer that no template has anything in common with


class _Tokens(NamedTuple):
    ids: np.ndarray
    counts: np.ndarray  # which of them have a label
    lacks_end: bool = False  # whether an answer is followed by no end token


def tokenize(examples: Data, tokenizer: Node, *, max_length: int) -> list[dict[str, list[int]]]:
    """Tokenises examples for a language model, with labels on each answer and its end token, and nowhere else.

    A warning says how many examples were cut, and how many have no label left.

    Args:
        examples: a list or a Hugging Face `Dataset` of dicts. Each has `messages`, a list of dicts with a `role` and
            a `content`; or `prompt` and `completion`, both as text or both as messages; or `text`, all of which is
            learnt; or `input_ids`, with any `labels` or `completion_mask`. A `sample_weight` is kept.
        tokenizer: a tokenizer of Transformers. Messages go through its chat template.
        max_length: the most tokens of an example. Longer ones lose their end.

    Returns:
        For each example, in order, a dict of `input_ids`, `attention_mask` and `labels`. The labels equal the tokens
        or are -100, and `fit` shifts them.

    >>> from transformers import AutoTokenizer
    >>> from nnxfit.data import tokenize
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> tokenize([{"prompt": "1 + 1 =", "completion": " 2"}], tokenizer, max_length=16)[0]["labels"]
    [-100, -100, -100, -100, 362, 50256]
    """
    max_length = checks.whole("max_length", max_length, 2)
    if not instance_of(tokenizer, "transformers", "PreTrainedTokenizerBase") or not tokenizer.is_fast:
        raise TypeError(
            "tokenizer must be one of Transformers that is backed by the tokenizers library, as from "
            f"AutoTokenizer.from_pretrained(name), got {checks.brief(tokenizer)}."
        )
    refuse_splits(examples, "examples")
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable) or hasattr(examples, "iloc"):
        raise TypeError(
            f"examples must be a list or a Dataset with a dict for each example, got {checks.brief(examples)}. For a "
            "table, pass table.to_dict('records')."
        )
    reader, rows, unused = _Reader(tokenizer, max_length), [], dict[str, None]()
    cut, unlabelled, endless = list[int](), list[int](), list[int]()
    for index, example in enumerate(examples):
        try:
            fields, form = _fields(example)
            found = reader.read(fields, form)
        except Exception as error:  # a chat template may raise anything
            raise ValueError(f"Example {index} cannot be tokenised: {text.printable(error)}") from error
        unused |= dict.fromkeys(sorted(fields.keys() - {*form, *_FORMS[form], WEIGHTS}))
        ids, counts = found.ids[:max_length], found.counts[:max_length]
        row = {TOKENS: ids.tolist(), MASK: [1] * len(ids), "labels": np.where(counts, ids, PADDING).tolist()}
        rows.append(row | ({WEIGHTS: fields[WEIGHTS]} if WEIGHTS in fields else {}))
        cut += [index] * (len(found.ids) > max_length)
        unlabelled += [index] * (not counts[1:].any())  # nothing comes before the first token to predict it from
        endless += [index] * found.lacks_end
    _report(len(rows), max_length, cut, unlabelled, endless, list(unused))
    return rows


def _report(
    total: int, max_length: int, cut: list[int], unlabelled: list[int], endless: list[int], unused: list[str]
) -> None:
    def counted(indices: list[int]) -> str:
        return f"{len(indices):,}" + (f" (number {text.some(map(str, indices), 3)})" if indices else "")

    if cut or unlabelled:
        warnings.warn(
            f"Of {text.counted(total, 'example')}, {counted(cut)} were cut to max_length={max_length}, and "
            f"{counted(unlabelled)} have no label left. An example that is cut loses the end of its answer, and one "
            "with no label teaches nothing.",
            stacklevel=3,
        )
    if endless:
        warnings.warn(
            f"Of {text.counted(total, 'example')}, {counted(endless)} have an answer with no end token, since the "
            "tokenizer or its chat template gives none. The model does not learn to stop there.",
            stacklevel=3,
        )
    if unused:
        warnings.warn(f"tokenize does not use the fields {text.some(map(repr, unused), 8)}.", stacklevel=3)


def _fields(example: RawItem) -> tuple[Example, tuple[str, ...]]:
    """The fields that have a value, and the example's form. A `Dataset` of several forms has None in the others."""
    if not isinstance(example, Mapping):
        raise TypeError(f"it must be a dict, such as {{'text': ...}}, and is {checks.brief(example)}.")
    fields = _lower_case(example)
    for form in _FORMS:
        if fields.keys() >= set(form):
            return fields, form
    raise ValueError(
        f"it needs 'messages', or 'prompt' and 'completion', or 'text', and has values only in {list(fields)!s:.200}."
    )


def _lower_case(mapping: Mapping[str, RawItem]) -> dict[str, RawItem]:
    given = {key: value for key, value in mapping.items() if value is not None}
    fields = {str(key).strip().lower(): value for key, value in given.items()}
    if len(fields) < len(given):
        raise ValueError(f"two of the keys {list(given)!s:.200} differ only in case or spaces.")
    return fields


def _messages(value: RawItem, name: str) -> list[Message]:
    if isinstance(value, str | Mapping) or not isinstance(value, Sequence | np.ndarray) or not len(value):
        raise TypeError(f"{name!r} must be a list of at least one message, and is {checks.brief(value)}.")
    messages = [_lower_case(each) if isinstance(each, Mapping) else {} for each in value]
    for i, message in enumerate(messages):
        message.setdefault("content", "" if "tool_calls" in message else None)
        if not isinstance(message.get("role"), str) or not isinstance(message["content"], str | list):
            raise TypeError(f"message {i} of {name!r} must have a 'role' and a 'content', as text: {value[i]!r:.200}.")
        if (role := message["role"].strip().lower()) not in _ROLES:
            raise ValueError(f"message {i} of {name!r} has the role {role!r:.80}, which is none of {_ROLES}.")
        message["role"] = role
    return messages


class _Reader:
    def __init__(self, tokenizer: Node, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}

    def read(self, fields: Example, form: tuple[str, ...]) -> _Tokens:
        if form == (TOKENS,):
            return _as_given(fields)
        if form == ("messages",):
            return self._conversation(_messages(fields["messages"], "messages"), 0, fields)
        if form == ("text",) and not isinstance(fields["text"], str):
            raise TypeError(f"'text' must be a string, and is {checks.brief(fields['text'])}.")
        prompt, completion = ("", fields["text"]) if form == ("text",) else (fields["prompt"], fields["completion"])
        if isinstance(prompt, str) and isinstance(completion, str):
            return self._plain(prompt, completion)
        if isinstance(prompt, str) or isinstance(completion, str):
            raise TypeError("'prompt' and 'completion' must both be text, or both be lists of messages.")
        first = _messages(prompt, "prompt")
        return self._conversation(first + _messages(completion, "completion"), len(first), fields)

    def _encode(self, whole: str, *, with_special: bool) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and where each ends in the text. One that spans the start of an answer belongs to the answer."""
        found = self._tokenizer(whole, add_special_tokens=with_special, return_offsets_mapping=True, verbose=False)
        ends = np.array([end for _, end in found["offset_mapping"]], int)
        return np.array(found[TOKENS], int), np.maximum.accumulate(ends)

    def _plain(self, prompt: str, completion: str) -> _Tokens:
        (ids, ends), start, end = self._encode(prompt + completion, with_special=True), 0, self._tokenizer.eos_token_id
        if len(ids) > 1 and ids[0] == ids[1] == self._tokenizer.bos_token_id and not ends[0]:
            ids, ends = ids[1:], ends[1:]  # the text has its own
        if prompt:
            start = int(ends.searchsorted(len(prompt), "right"))
        if end is not None and (not len(ids) or ids[-1] != end):
            ids = np.append(ids, end)
        return _Tokens(ids, np.arange(len(ids)) >= min(start, len(ids) - (end is not None)), lacks_end=end is None)

    def _conversation(self, messages: list[Message], first: int, fields: Example) -> _Tokens:
        """The answers are the assistant's messages from the one numbered `first` on."""
        if not self._tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template. Set tokenizer.chat_template, or give plain text.")
        tools = json.loads(tools) if isinstance(tools := fields.get("tools"), str) else tools  # as TRL stores them
        options = {"tools": tools or None, **fields.get("chat_template_kwargs", {}), "tokenize": False}
        whole = self._tokenizer.apply_chat_template(messages, **options)
        ids, ends = self._encode(whole, with_special=False)
        counts, lacks_end = np.zeros(len(ids), bool), False
        for start, stop in self._answers(messages, first, whole, options):
            at, after = int(ends.searchsorted(start, "right")), int(ends.searchsorted(stop, "left")) + 1
            if at >= self._max_length:
                break
            after = last = max(after if stop > start else at, at)
            if at < after <= len(ids) and ids[after - 1] in self._special and ends[after - 1] > stop:
                last -= 1  # a tool call may have an end token of its own, which ends in the same letters
            while last < len(ids) and ids[last] not in self._special and not whole[stop : ends[last]].strip():
                last += 1  # a space may come before the end token
            has_end = last < len(ids) and ids[last] in self._special
            counts[at : last + 1 if has_end else after] = True
            lacks_end |= not has_end
        return _Tokens(ids, counts, lacks_end)

    def _answers(
        self, messages: list[Message], first: int, whole: str, options: Mapping[str, RawItem]
    ) -> Iterator[tuple[int, int]]:
        """Where each answer lies in the text: it is what changes when the answer is swapped for another.

        This needs no marks in the template, and allows for one that trims answers or writes out tool calls.
        """
        render = partial(self._tokenizer.apply_chat_template, **options)
        for i, message in enumerate(messages):
            if i < first or message["role"] != "assistant":
                continue
            swapped = [*messages[:i], {"role": "assistant", "content": _STAND_IN}, *messages[i + 1 :]]
            before, found, after = render(swapped).partition(_STAND_IN)
            if not found or _STAND_IN in after:
                raise ValueError(f"the chat template does not write the answer in message {i} exactly once.")
            bare = {key: value for key, value in message.items() if key != "tool_calls"}
            if message.get("tool_calls") and render([*messages[:i], bare, *messages[i + 1 :]]) == whole:
                raise ValueError(f"message {i} has tool_calls, and the chat template does not write them.")
            start = _shared_start(before, whole)
            # The template may put more after its generation prompt, such as the reasoning, and the model must too.
            asked = render(messages[:i], add_generation_prompt=True) if i else ""
            if 0 < len(asked) < start and whole.startswith(asked) and asked != render(messages[:i]):
                start = len(asked)
            yield start, max(len(whole) - _shared_start(after[::-1], whole[::-1]), start)


def _shared_start(part: str, whole: str) -> int:
    if whole.startswith(part):
        return len(part)
    return next((i for i, (a, b) in enumerate(zip(part, whole, strict=False)) if a != b), len(whole))


def _as_given(fields: Example) -> _Tokens:
    ids = np.asarray(fields[TOKENS])
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{TOKENS!r} must be a list of token ids.")
    given = {name: np.asarray(fields[name]) for name in sorted(_FORMS[(TOKENS,)] & fields.keys())}
    if wrong := [name for name, values in given.items() if values.shape != ids.shape]:
        raise ValueError(f"{wrong[0]!r} must have a value for each of its {len(ids)} tokens.")
    labels = given.pop("labels", ids)
    if ((labels != ids) & (labels != PADDING)).any():
        raise ValueError(f"its labels must equal {TOKENS!r} or be -100. Give other labels straight to Batches.")
    real = given.get(MASK, np.ones(ids.shape)) != 0
    return _Tokens(ids.astype(int)[real], np.all([labels != PADDING, *given.values()], axis=0)[real])
