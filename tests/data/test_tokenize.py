"""Labels are compared as text, with a real tokenizer and templates in the styles of several families."""

import copy

import pytest

from nnxfit.data import tokenize

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.xdist_group("tokenize")]

END = "<|im_end|>"
TRIMS = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content | trim }} <|im_end|>\n{% endfor %}"
# It shows the reasoning of the last answer only, and writes out tool calls.
THINKS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}[think]{{ m.reasoning }}[/think]{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}[call]{{ call.name }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def learnt(example, tokenizer, max_length=200):
    (row,) = tokenize([example], tokenizer, max_length=max_length)
    assert all(label in (token, -100) for token, label in zip(row["input_ids"], row["labels"], strict=True))
    assert row["attention_mask"] == [1] * len(row["input_ids"])
    return tokenizer.decode([label for label in row["labels"] if label >= 0])


def test_every_answer_counts_with_its_end_token_and_nothing_else_does(tokenizer):
    messages = turns("Say yes", "yes", "yes", "Größe 🙂 assistant", "Nothing", "", "Bye")
    assert learnt({"messages": messages}, tokenizer) == f"yes{END}Größe 🙂 assistant{END}{END}"
    (row,) = tokenize([{"messages": messages}], tokenizer, max_length=200)
    assert row["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert learnt({"prompt": messages[:3], "completion": messages[3:4]}, tokenizer) == f"Größe 🙂 assistant{END}"


def test_templates_that_trim_reason_or_call_tools(tokenizer):
    assert learnt({"messages": turns("a", " b \n", "c", "d")}, with_template(tokenizer, TRIMS)) == f" b {END} d {END}"
    messages = turns("a", None, "c", "d")
    messages[1]["tool_calls"], messages[3]["reasoning"] = [{"name": "look"}], "hm"
    expected = f"[call]look{END}[think]hm[/think]d{END}"
    assert learnt({"messages": messages}, with_template(tokenizer, THINKS)) == expected
    assert learnt({"messages": turns("a", "b")}, with_template(tokenizer, THINKS)) == f"[think][/think]b{END}"
    own_end = THINKS.replace(
        "{% endfor %}<|im_end|>\n", "{% endfor %}{{ '<|endoftext|>' if m.tool_calls else '<|im_end|>' }}"
    )
    assert learnt({"messages": messages[:3]}, with_template(tokenizer, own_end)) == "[call]look<|endoftext|>"
    with pytest.raises(ValueError, match="has tool_calls, and the chat template does not write them"):
        learnt({"messages": messages}, tokenizer)
    endless = with_template(tokenizer, "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}")
    with pytest.warns(UserWarning, match="have an answer with no end token"):
        assert learnt({"messages": turns("a", "b", "c")}, endless) == "b"


def test_plain_text_and_tokens(tokenizer):
    assert learnt({"prompt": "The sky is", "completion": " blue"}, tokenizer) == f" blue{END}"
    assert learnt({"prompt": "The sky is ", "completion": f"blue{END}"}, tokenizer) == f" blue{END}"
    assert learnt({"prompt": "The sky", "completion": ""}, tokenizer) == END
    assert learnt({"text": "The sky"}, tokenizer) == f"The sky{END}"
    given = {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 1, 1]}
    assert tokenize([given | {"sample_weight": 2}], tokenizer, max_length=8) == [
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [-100, 6, 7], "sample_weight": 2}
    ]


def test_data_as_people_save_it_gives_the_same(tokenizer):
    from datasets import Dataset

    clean = [{"messages": turns("a", "b")}, {"text": "c"}]
    typed = [{"Messages": [{"Role": "User", "Content": "a"}, {"role": "ASSISTANT ", "content": "b"}]}, {"text ": "c"}]
    table = Dataset.from_list([{"messages": None, "text": None} | each for each in clean])
    for data in (typed, table, iter(clean)):
        assert tokenize(data, tokenizer, max_length=64) == tokenize(clean, tokenizer, max_length=64)
    with pytest.warns(UserWarning, match="does not use the fields 'id', 'text'"):
        tokenize([{"messages": turns("a", "b"), "text": "c", "id": 1}], tokenizer, max_length=64)


def test_what_is_cut_is_counted(tokenizer):
    examples = [{"messages": turns(*each)} for each in (("a", "b"), ("a", "b " * 50), ("a " * 50, "b"), ("a",))]
    with pytest.warns(
        UserWarning, match=r"Of 4 examples, 2 \(number 1, 2\) were cut .* 2 \(number 2, 3\) have no label"
    ):
        rows = tokenize(examples, tokenizer, max_length=40)
    assert len(rows) == 4 and len(rows[1]["labels"]) == 40 and rows[1]["labels"][-1] == rows[1]["input_ids"][-1] != 2


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("hello", "must be a dict"),
        ({"question": "a", "answer": "b"}, "it needs 'messages'"),
        ({"messages": "[]"}, "must be a list"),
        ({"messages": [{"from": "human", "value": "a"}]}, "must have a 'role' and a 'content'"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "has the role 'gpt'"),
        ({"messages": turns("a", float("nan"))}, "message 1 of 'messages'"),
        ({"prompt": turns("a"), "completion": "b"}, "both be text"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "'completion_mask' must have a value for each"),
    ],
)
def test_a_bad_example_is_named_by_its_index(tokenizer, example, message):
    with pytest.raises(ValueError, match=f"Example 1 .*{message}"):
        tokenize([{"text": "fine"}, example], tokenizer, max_length=8)


def test_a_template_runs_in_the_tokenizers_sandbox(tokenizer):
    with pytest.raises(ValueError, match=r"Example 0 .*unsafe"):
        learnt({"messages": turns("a", "b")}, with_template(tokenizer, "{{ messages.append(1) }}"))
