import numpy as np
import pytest

from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def numbered(lengths):
    """Each example's tokens are its number, from 1."""
    return [{"input_ids": [i + 1] * length} for i, length in enumerate(lengths)]


def rows_of(batches):
    return [tuple(dict.fromkeys(row[row > 0].tolist())) for batch in batches for row in batch["input_ids"]]


@pytest.mark.parametrize("seed", range(5))
def test_every_example_comes_once_and_whole_in_batches_of_one_shape(seed):
    random = np.random.default_rng(seed)
    length, rows = random.integers(8, 40), random.integers(1, 6)
    lengths = random.integers(0, length + 1, random.integers(5, 60))
    data = Batches(numbered(lengths), rows, pack=length, seed=seed)
    for epoch in (1, 2):
        batches, found = list(data.epoch(epoch)), np.zeros(len(lengths), int)
        assert len(batches) == len(data)
        for batch in batches:
            assert {field.shape for field in batch.values()} == {(rows, length)}
            np.testing.assert_array_equal(batch["attention_mask"], batch["segments"] > 0)
            np.testing.assert_array_equal(batch["labels"], np.where(batch["position_ids"], batch["input_ids"], -100))
            for ids, segments, positions in zip(
                batch["input_ids"], batch["segments"], batch["position_ids"], strict=True
            ):
                for segment in range(1, segments.max() + 1):
                    (number,) = set(ids[segments == segment])
                    assert positions[segments == segment].tolist() == list(range(lengths[number - 1]))
                    found[number - 1] += 1
        np.testing.assert_array_equal(found, lengths > 0)
    assert rows_of(data.epoch(2, start=1)) == rows_of(data.epoch(2))[rows:]


def test_rows_are_nearly_full_and_change_with_the_seed_and_the_epoch():
    lengths = np.random.default_rng(0).integers(10, 60, 400)
    data, other = (Batches(numbered(lengths), 1, pack=128, seed=seed) for seed in (0, 1))
    first = rows_of(data)
    assert lengths.sum() / 128 / len(data) > 0.97 and first == rows_of(Batches(numbered(lengths), 1, pack=128, seed=0))
    for changed in (rows_of(other), rows_of(data.epoch(2))):
        assert len(set(first) & set(changed)) < len(first) / 4


def test_fields_follow_their_tokens():
    examples = [
        {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "y": [9, 6, 7, 8], "sample_weight": 2.0, "id": "a"},
        {"input_ids": [3], "attention_mask": [1], "y": [4], "sample_weight": 0.5, "id": "b"},
    ]
    (batch,) = Batches(examples, 1, pack=5, pad={"input_ids": 1})
    assert {name: field[0].tolist() for name, field in batch.items()} == {
        "input_ids": [5, 6, 7, 3, 1],
        "y": [6, 7, 8, 4, -100],  # shifted already, so the first of each counts
        "sample_weight": [2, 2, 2, 0.5, 0],
        "attention_mask": [1, 1, 1, 1, 0],
        "segments": [1, 1, 1, 2, 0],
        "position_ids": [0, 1, 2, 0, 0],
    }


def test_a_hugging_face_data_set_and_columns_give_what_a_list_does():
    from datasets import Dataset

    examples = numbered([3, 1, 4, 1, 5])
    columns = {"input_ids": [np.uint16(each["input_ids"]) for each in examples]}
    for data in (Dataset.from_list(examples), columns):
        np.testing.assert_equal(list(Batches(data, 2, pack=5)), list(Batches(examples, 2, pack=5)))
    assert len(Batches(examples, 2, pack=5, drop_remainder=True)) == 1


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (numbered([2, 9]), "Example 1 has 9 tokens, and a row holds 8"),
        ([([1, 2], [2, 3])], "dicts with a list of tokens"),
        ([{"input_ids": [1, 2], "label": 1}], "To classify whole texts, use pad=True"),
        ([{"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1, 2]}], "Example 1 has a value for each token in"),
        ([{"input_ids": [1, 2], "position_ids": [5, 6]}], "counts each example's 'position_ids' from 0"),
        ([{"input_ids": [1, 2], "source": 3}], "pack leaves out 'source'"),
        (numbered([0]), "have no tokens"),
    ],
)
def test_mistakes_are_named(examples, message):
    with pytest.raises((ValueError, UserWarning), match=message):
        Batches(examples, 2, pack=8)
