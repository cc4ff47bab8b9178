"""A loader gives each epoch the order that it gives in a hand-written loop, and a resumed run gets the same."""

import threading

import datasets
import grain
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Crash, Net, bare_fit, crash_at, quiet_fit

from nnxfit import Evaluate, Period, evaluate, predict
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("ignore:train_ds cannot seek", "ignore:The epoch hooks")

COUNT, SIZE, EPOCHS = 16, 4, 3
X, Y = np.arange(COUNT, dtype=np.float32)[:, None], np.arange(COUNT) % 2


class Diary(nnx.Module):
    """Keeps the inputs that it is trained on."""

    def __init__(self):
        self.bias, self.seen, self.count = nnx.Param(jnp.zeros(2)), nnx.Variable(jnp.zeros(64)), nnx.Variable(0)

    def __call__(self, x):
        at = self.count.get_value()
        self.seen[...] = self.seen[...].at[at + jnp.arange(len(x))].set(x[:, 0])
        self.count.set_value(at + len(x))
        return x * self.bias[...] / COUNT

    def read(self):
        return np.asarray(self.seen[...])[: self.count.get_value()].tolist()


def order(data, *callbacks, fit=bare_fit, **more):
    return fit(
        Diary(), data, optimizer=optax.sgd(0.1), callbacks=callbacks, **{"num_epochs": EPOCHS} | more
    ).model.read()


def flat(batches):
    return [
        value for batch in batches for value in np.ravel(batch["x"] if isinstance(batch, dict) else batch[0]).tolist()
    ]


def assert_reshuffles_and_resumes(make, expected, steps=(2, 4, 6, 9), **more):
    """`make(again)` builds the loader as a new process would. `again` is true in one that resumes."""
    assert order(make(False), **more) == expected
    assert expected[: len(expected) // EPOCHS] != expected[-len(expected) // EPOCHS :]
    for step in steps:
        saving = {"fit": quiet_fit, "resume": True, "log_name": f"at{step}", **more}
        with pytest.raises(Crash):
            order(make(False), crash_at(step), **saving)
        assert order(make(True), **saving) == expected, step


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def torch_loader(torch, kind, seed=0):
    data = torch.utils.data
    examples = data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    sampler = data.DistributedSampler(examples, num_replicas=1, rank=0)
    torch.manual_seed(seed)
    options = {
        "shuffle": {"batch_size": SIZE, "shuffle": True},
        "generator": {"batch_size": SIZE, "shuffle": True, "generator": torch.Generator().manual_seed(seed)},
        "sampler": {"batch_size": SIZE, "sampler": sampler},
        "batch sampler": {"batch_sampler": data.BatchSampler(sampler, SIZE, drop_last=False)},
        "persistent workers": {"batch_size": SIZE, "shuffle": True, "num_workers": 1, "persistent_workers": True},
    }
    return data.DataLoader(examples, **options[kind]), sampler


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("kind", ["shuffle", "generator", "sampler", "batch sampler", "persistent workers"])
def test_pytorch(torch, kind):
    loader, sampler = torch_loader(torch, kind)
    expected = []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        expected += flat(loader)
    # The process that resumes has another random state, and a second loader draws from it between steps.
    other = torch.utils.data.DataLoader(loader.dataset, COUNT, shuffle=True)
    assert_reshuffles_and_resumes(
        lambda again: torch_loader(torch, kind, seed=int(again))[0], expected, test_ds=other, eval_freq=Period(steps=3)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:os.fork")
def test_scoring_the_training_loader_does_not_rewind_its_persistent_workers(torch):
    loader, _ = torch_loader(torch, "persistent workers")
    expected = order(loader, steps_per_call=2)
    loader, _ = torch_loader(torch, "persistent workers")
    assert order(loader, Evaluate(loader, every=Period(steps=1), name="fitted"), steps_per_call=2) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shuffle", "sampler"])
def test_a_loop_of_short_fits_goes_on_reshuffling(torch, kind):
    expected, found = order(torch_loader(torch, kind)[0]), []
    loader, sampler = torch_loader(torch, kind)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        found += order(loader, num_epochs=1)
    assert found == expected


@pytest.mark.slow
def test_a_hugging_face_stream():
    def make(_):
        return datasets.Dataset.from_dict({"x": X, "y": Y}).to_iterable_dataset(num_shards=4).shuffle(0, buffer_size=4)

    stream, expected = make(False), []
    for epoch in range(EPOCHS):
        stream.set_epoch(epoch)
        expected += flat(stream)
    assert_reshuffles_and_resumes(make, expected, batch_size=SIZE)


@pytest.mark.lower_bounds
@pytest.mark.slow
@pytest.mark.parametrize("with_keras", [False, True])
def test_keras_hooks(with_keras, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")

    class Shuffling(pytest.importorskip("keras").utils.PyDataset if with_keras else object):
        def __init__(self, _=None):
            super().__init__()
            self.order, self.random, self.shift = np.arange(COUNT), np.random.default_rng(0), 0

        def __len__(self):
            return COUNT // SIZE

        def __getitem__(self, i):
            rows = self.order[i * SIZE : (i + 1) * SIZE]
            return X[rows] + self.shift, Y[rows]

        def on_epoch_begin(self):
            self.shift += 0.25

        def on_epoch_end(self):
            self.random.shuffle(self.order)

    loader, expected = Shuffling(), []
    for _ in range(EPOCHS):
        loader.on_epoch_begin()
        expected += flat(loader[i] for i in range(len(loader)))
        loader.on_epoch_end()
    assert_reshuffles_and_resumes(Shuffling, expected)
    trained, scored = Shuffling(), Shuffling()
    order(trained)
    assert trained.order.tolist() == loader.order.tolist()
    evaluate(Diary(), scored)
    assert scored.shift == 0


def noisy():
    def with_noise(i, random):
        return X[i] + np.float32(random.integers(64) / 64), Y[i]

    return grain.MapDataset.range(COUNT).seed(0).shuffle().random_map(with_noise)


GRAIN = {
    "batches": lambda data: data.batch(SIZE),
    "stream": lambda data: data.to_iter_dataset().batch(SIZE),
    "filtered stream": lambda data: data.filter(lambda example: example[0][0] >= 4).to_iter_dataset().batch(3),
    "filtered batches": lambda data: data.batch(2).filter(lambda batch: batch[1][0] == 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", GRAIN)
def test_grain_goes_on_to_its_next_epochs(form):
    expected = flat(GRAIN[form](noisy().repeat(EPOCHS)))
    assert_reshuffles_and_resumes(lambda _: GRAIN[form](noisy()), expected, steps=(2, 4, 6))


@pytest.mark.slow
def test_grain_examples_are_drawn_anew_in_each_epoch():
    rows = [np.random.RandomState([0, e + 1]).permutation(COUNT) + e * COUNT for e in range(EPOCHS)]
    expected = flat(noisy().repeat()[int(i)] for i in np.concatenate(rows))
    assert_reshuffles_and_resumes(lambda _: noisy(), expected, steps=(2, 4, 6), batch_size=SIZE)


@pytest.mark.parametrize("form", ["examples", "batches", "stream", "limited stream"])
def test_a_split_of_a_grain_shuffle_keeps_its_examples(form):
    shuffled = grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(0)
    data = {
        "examples": Batches(shuffled[:12], SIZE),
        "batches": shuffled[:12].shuffle(1).batch(SIZE),
        "stream": shuffled[:12].shuffle(1).to_iter_dataset().batch(SIZE),
        "limited stream": grain.experimental.LimitIterDataset(shuffled.to_iter_dataset(), 12).batch(SIZE),
    }
    epochs = np.reshape(order(data[form]), (EPOCHS, 12)).tolist()
    assert all(set(epoch) == set(flat(shuffled[:12])) for epoch in epochs)
    assert (epochs[0] == epochs[1]) == (form == "limited stream")


def test_a_split_of_a_hugging_face_shuffle_keeps_its_examples():
    stream = datasets.Dataset.from_dict({"x": X, "y": Y}).to_iterable_dataset(num_shards=4)
    with pytest.warns(UserWarning, match="set_epoch is not called"):
        assert order(stream.shuffle(0).take(12), batch_size=SIZE) == flat(stream.shuffle(0).take(12)) * EPOCHS
    epochs = np.reshape(order(stream.take(12).shuffle(0), batch_size=SIZE), (EPOCHS, 12)).tolist()
    assert epochs[0] != epochs[1] and all(set(epoch) == set(range(12)) for epoch in epochs)


def test_a_random_map_on_a_grain_stream_is_drawn_anew():
    stream = grain.MapDataset.range(COUNT).to_iter_dataset()
    noise = stream.random_map(lambda i, random: (random.random(1, np.float32), Y[i]), seed=0)
    assert len(set(order(noise, batch_size=SIZE))) == EPOCHS * COUNT


@pytest.mark.slow
def test_filtered_grain_examples_fill_their_batches():
    def make(_):
        return grain.MapDataset.source(list(zip(X, Y, strict=True))).filter(lambda example: example[0][0] >= 6)

    orders = [np.random.RandomState([0, epoch + 1]).permutation(COUNT) for epoch in range(EPOCHS)]
    expected = [i for each in orders for i in each.tolist() if i >= 6]
    assert_reshuffles_and_resumes(make, expected, steps=(2, 3, 5), batch_size=SIZE)
    batches = Batches(make(False), SIZE)
    assert len(batches) == 3 and [len(y) for _, y in batches] == [4, 4, 2]
    np.testing.assert_array_equal(predict(nnx.Sequential(), make(False), batch_size=SIZE), X[6:])
    with pytest.raises(ValueError, match="is empty"):
        order(make(False).filter(lambda _: False), batch_size=SIZE)


@pytest.mark.parametrize("batched", [False, True])
def test_a_grain_map_is_read_by_several_threads_at_once(batched):
    """Each of two late examples can be read only while the other is."""
    meeting = threading.Barrier(2, timeout=20)

    def read(i):
        if i in (9, 14):
            meeting.wait()
        return X[i], Y[i]

    data = grain.MapDataset.range(COUNT).map(read)
    found = predict(nnx.Sequential(), data.batch(SIZE) if batched else data, batch_size=None if batched else SIZE)
    np.testing.assert_array_equal(found, X)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mix", "interleave", "interleave of a map"])
def test_grains_shuffles_go_on_below_a_mix_or_an_interleave(kind):
    import grain

    parts = [grain.MapDataset.range(at, at + 12).shuffle(seed=at).to_iter_dataset() for at in (0, 12)]
    sources = grain.MapDataset.source(parts) if kind.endswith("map") else parts
    stream = (
        grain.IterDataset.mix(parts)
        if kind == "mix"
        else grain.experimental.InterleaveIterDataset(sources, cycle_length=2)
    )
    seen = []
    data = stream.map(lambda i: seen.append(i) or (np.float32([i] * 6), i % 2))
    bare_fit(Net(), data, batch_size=8, num_epochs=2)
    assert sorted(seen[-24:]) == list(range(24)) and seen[:24] != seen[-24:]


@pytest.mark.slow
def test_a_stream_that_is_split_by_a_filter_on_positions_keeps_its_held_out_part_out():
    import datasets

    whole = datasets.Dataset.from_dict(
        {"x": [[float(i)] * 6 for i in range(40)], "y": [0, 1] * 20}
    ).to_iterable_dataset(4)
    numbered = whole.map(lambda row, i: {"i": i}, with_indices=True).filter(lambda row: row["i"] >= 8)
    for train in (whole.filter(lambda row, i: i >= 8, with_indices=True), numbered.remove_columns("i")):
        seen = set()
        with pytest.warns(UserWarning, match="held-out"):
            bare_fit(Net(), train.map(lambda row, seen=seen: seen.update(row["x"]) or row), batch_size=8, num_epochs=3)
        assert seen == set(range(8, 40))


@pytest.mark.slow
def test_grains_splits_that_repeat_or_may_leak_get_a_warning():
    import grain

    rows = grain.MapDataset.range(16).map(lambda i: (np.float32([i] * 6), i % 2))
    with pytest.warns(UserWarning, match="every epoch has one order"):
        bare_fit(Net(), rows.shuffle(0)[:8].batch(4).to_iter_dataset(), num_epochs=1)
    drawn = rows.random_map(lambda row, rng: (row, rng.random()), seed=0).filter(lambda pair: pair[1] < 0.7)
    with pytest.warns(UserWarning, match="filter after a random map"):
        bare_fit(Net(), drawn.map(lambda pair: pair[0]), batch_size=16, num_epochs=1)
