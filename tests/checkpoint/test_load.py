import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import ROOT, Net, assert_same, blobs, quiet_fit, weights

import nnxfit
from nnxfit import Checkpoint, load_ckpt, save_ckpt

DATA = blobs()


def saved(seed=1):
    return Net(seed=seed, stateful=True)


def test_an_abstract_model_is_filled_and_in_eval_mode():
    save_ckpt(saved(), "one")
    model, expected = load_ckpt(nnx.eval_shape(saved), "one"), saved()
    expected.eval()
    assert_same(model, expected)
    np.testing.assert_array_equal(model(DATA[0]), expected(DATA[0]))


@pytest.mark.lower_bounds
@pytest.mark.parametrize("name", ["one", "a[1]", "a%20b#c?d", "a*", "a:b|c é"])
def test_under_any_name_it_loads_and_orbax_reads_it_without_nnxfit(name):
    save_ckpt(saved(), name)
    assert_same(load_ckpt(saved(0), name), saved())
    tree = ocp.StandardCheckpointer().restore(Path(name).absolute())
    np.testing.assert_array_equal(tree["head"]["kernel"], saved().head.kernel[...])


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    "form", [nnx.state, lambda m: nnx.to_pure_dict(nnx.state(m)), lambda m: nnx.state(m, nnx.Not(nnx.RngState))]
)
def test_a_plain_orbax_save_loads_from_its_highest_number(form):
    def make(seed):
        return nnx.Dict(value=nnx.Sequential(saved(seed)))  # integer keys, and a layer named as Variables' field is

    with ocp.StandardCheckpointer() as checkpointer:
        for step in (9, 10):
            checkpointer.save(Path(f"plain/{step}").absolute(), form(make(step)))
    assert_same(weights(load_ckpt(make(0), "plain"), nnx.Param), weights(make(10), nnx.Param))
    assert_same(weights(load_ckpt(make(0), "plain", which=9), nnx.Param), weights(make(9), nnx.Param))


@pytest.mark.lower_bounds
def test_a_checkpoint_managers_folder_loads():
    with ocp.CheckpointManager(Path("managed").absolute()) as manager:
        manager.save(3, args=ocp.args.StandardSave(nnx.state(saved())))
    assert_same(load_ckpt(saved(0), "managed"), saved())


@pytest.mark.lower_bounds
def test_orbax_composites_prefixes_and_v1_load():
    import orbax.checkpoint.experimental.v1 as v1

    def make(seed):
        return nnx.Dict({"a%20b": Net(seed=seed)})  # orbax's keys are not escaped as ours are

    def items(**states):
        return ocp.args.Composite(**{name: ocp.args.StandardSave(state) for name, state in states.items()})

    state, other = nnx.state(make(1)), nnx.state(make(2))
    with ocp.CheckpointManager(Path("composite").absolute()) as manager:
        manager.save(1, args=items(net=state, ema=other))
        manager.save(2, args=items(net=state, adam={"count": np.ones(2)}))
    options = ocp.CheckpointManagerOptions(step_prefix="ckpt", step_format_fixed_length=4)
    with ocp.CheckpointManager(Path("prefixed").absolute(), options=options) as manager:
        manager.save(9, args=ocp.args.StandardSave(other))
        manager.save(10, args=ocp.args.StandardSave(state))
    v1.save(Path("v1").absolute(), state)
    for path in ("composite", "composite/2", "composite/1/net", "prefixed", "v1"):
        assert_same(load_ckpt(make(0), path, missing_ok=True), make(1))
    assert_same(load_ckpt(make(0), "prefixed", which=9), make(2))
    with pytest.raises(ValueError, match=r"ema, net.*Pass the folder of one"):
        load_ckpt(make(0), "composite", which=1, missing_ok=True)


def test_missing_ok_hides_nothing_that_is_there():
    with ocp.CheckpointManager(Path("root/managed").absolute()) as manager:
        manager.save(3, args=ocp.args.StandardSave(nnx.state(Net())))
    with pytest.warns(UserWarning, match="below it: root/managed/3"):
        load_ckpt(Net(), "root", missing_ok=True)
    Path("root/managed/3/default/_METADATA").unlink()
    with pytest.raises(ValueError, match="_METADATA is missing"):
        load_ckpt(Net(), "root/managed", missing_ok=True)
    Path("weights.npz").touch()
    with pytest.raises(FileNotFoundError, match="it is a file"):
        load_ckpt(Net(), "weights.npz", missing_ok=True)


@pytest.mark.slow
def test_the_root_gives_the_newest_run_with_a_best_and_says_which(capsys):
    quiet_fit(Net(), DATA, num_epochs=1, log_name="z")
    newest = quiet_fit(Net(seed=2), DATA, num_epochs=1, log_name="a")
    with pytest.raises(FloatingPointError):
        quiet_fit(Net(), (DATA[0] * np.nan, DATA[1]), num_epochs=1, log_name="m")
    assert_same(load_ckpt(Net()), newest.model)
    assert newest.ckpt_dir.name in capsys.readouterr().out


def test_which_picks_the_last_or_a_step():
    seen = {}
    note = nnxfit.Callback(lambda run: seen.update({run.step: weights(run.model)}), every=1)
    quiet_fit(Net(), DATA, DATA, optax.sgd(1e-3), num_epochs=4, callbacks=[note, Checkpoint(every=1, keep=2)])
    assert_same(load_ckpt(Net(), which="last"), seen[4])
    assert_same(load_ckpt(Net(), which=3), seen[3])
    with pytest.raises(FileNotFoundError, match="which=99"):
        load_ckpt(Net(), which=99)


def test_nothing_to_load():
    Path("empty").mkdir()
    model = saved()
    for path in ("typo", "empty"):
        with pytest.raises(FileNotFoundError, match="No checkpoint"):
            load_ckpt(model, path)
        assert load_ckpt(model, path, missing_ok=True) is model
    with pytest.warns(UserWarning, match="loads nothing"):
        assert load_ckpt(model, None) is model and not model.dropout.deterministic


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net(5), r"head/kernel is \(8, 3\) in the checkpoint and \(8, 5\) in the model"),
        (lambda: Net(param_dtype=jnp.bfloat16), "is float32 in the checkpoint and bfloat16 in the model"),
        (lambda: Net(stateful=True), "is only in the model"),
        (lambda: nnx.Dict(head=Net().head), "hidden/bias is only in the checkpoint"),
    ],
)
def test_a_mismatch_names_the_leaf_and_leaves_the_model_alone(make, message):
    save_ckpt(Net(seed=1), "one")
    model = make()
    with pytest.raises(ValueError, match=message):
        load_ckpt(model, "one")
    assert_same(model, make())


@pytest.mark.slow
def test_damage_to_any_file_is_found_before_the_model_is_touched():
    run = quiet_fit(Net(seed=1), DATA, num_epochs=1)
    for path in [p for p in run.best.path.rglob("*") if p.is_file() and p.stat().st_size]:
        content = path.read_bytes()
        for damaged, message in [
            (content[:-3], "truncated"),
            (content[:-1] + bytes([content[-1] ^ 1]), "changed|not JSON"),
            (None, "missing"),
        ]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            model = Net()
            with pytest.raises(ValueError, match=message):
                load_ckpt(model, missing_ok=True)
            assert_same(model, Net())
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: json.dumps(m | {"format": 3}), "format 3.*Upgrade"),
        (lambda m: json.dumps(m | {"arrays": 3}), "incomplete"),
        (lambda m: json.dumps(m | {"files": {"../outside": [0, 0]}}), "missing"),
        (lambda m: "[" * 10**6, "nested too deeply"),
        (lambda m: " " * (64 * 2**20 + 1), "past the limit"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(change, message):
    save_ckpt(Net(), "one")
    Path("outside").touch()
    manifest = Path("one/nnxfit.json")
    manifest.write_text(change(json.loads(manifest.read_text())))
    with pytest.raises(ValueError, match=message):
        load_ckpt(Net(), "one")


def test_saving_replaces_a_checkpoint_and_nothing_else():
    for seed in (1, 2):
        save_ckpt(saved(seed), "one")
    assert_same(load_ckpt(saved(0), "one"), saved(2))
    with pytest.raises(FileExistsError):
        save_ckpt(saved(), ".")
    assert [path.name for path in Path().iterdir()] == ["one"]


def test_only_loads_a_backbone_under_a_new_head_and_reports_the_rest(capsys):
    save_ckpt(saved(), "one")
    head, model = nnx.PathContains("head"), Net(5, stateful=True)
    load_ckpt(model, "one", only=nnx.Not(head))
    assert_same(weights(model, nnx.Not(head)), weights(saved(), nnx.Not(head)))
    assert_same(model.head, Net(5, stateful=True).head)
    assert "head/bias, head/kernel" in capsys.readouterr().out
    with pytest.raises(ValueError, match="matches nothing"):
        load_ckpt(model, "one", only=nnx.PathContains("haed"))
    with pytest.raises(ValueError, match="stay without values"):
        load_ckpt(nnx.eval_shape(saved), "one", only=nnx.Not(head))


@pytest.mark.lower_bounds
@pytest.mark.filterwarnings("ignore:The run's JAX version")
@pytest.mark.parametrize("folder", sorted((ROOT / "tests/checkpoint/formats").glob("v*")), ids=lambda p: p.name)
def test_every_released_format_loads_and_resumes(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder.parent)
    from job import train

    shutil.copytree(folder, "checkpoints")
    recorded = nnxfit.load_run("checkpoints")
    assert nnxfit.evaluate(load_ckpt(saved(0)), DATA)["loss"] == pytest.approx(recorded.best.value, rel=1e-5)
    resumed, unbroken = train("checkpoints"), train("unbroken")
    assert resumed.ckpt_dir == recorded.ckpt_dir and resumed.history[: len(recorded.history)] == recorded.history
    assert_same((resumed.model, resumed.optimizer), (unbroken.model, unbroken.optimizer), 1e-4)
    assert resumed.history == [pytest.approx(row, rel=1e-4) for row in unbroken.history]


def test_a_checkpoint_does_not_give_away_where_it_was_written(tmp_path):
    nnxfit.save_ckpt(Net(), "model")
    contents = [path.read_bytes() for path in (tmp_path / "model").rglob("*") if path.is_file()]
    assert contents and not any(tmp_path.name.encode() in content for content in contents)
