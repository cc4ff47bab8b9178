"""Runs in a bucket of a real S3 server, against the same runs on the local disk."""

import contextlib
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import ROOT, Crash, Net, assert_same, blobs, checkpoints, crash_at, quiet_fit, scalars, weights
from s3_server import BUCKET, Proxy, S3Server, error_reply
from upath import UPath

import nnxfit
from nnxfit import Best, Callback, Checkpoint, Period, load_ckpt, load_run, save_ckpt
from nnxfit._base import buckets, files
from nnxfit._base.threads import in_background, in_parallel
from nnxfit._store import in_bucket, locks, store, writer
from nnxfit._store.format import SavedCheckpoint
from nnxfit._store.shards import shards_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("s3"),
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS"),
]
DATA, TEST = blobs(), blobs(30, seed=1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        server.start()
        yield server
        server.stop()


@pytest.fixture
def url(server):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def shared_proxy(server):
    yield (proxy := Proxy(server))
    proxy.close()


@pytest.fixture
def proxy(shared_proxy, monkeypatch):
    monkeypatch.setattr(shared_proxy, "answer", shared_proxy.answer)
    return shared_proxy


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "SECONDS_BETWEEN_RENEWALS", 0.1)


def place(url, proxy=None, **options):
    return files.as_path("url", UPath(url, **options, **({"endpoint_url": proxy.url} if proxy else {})))


def upload(folder, url):
    for name in files.files_under(Path(folder)):
        buckets.upload(Path(folder, name), place(url) / name)


def objects(url):
    return buckets.sizes_under(files.as_path("url", url))


def train(root, *callbacks, model=None, optimizer=None, **changes):
    arguments = {"num_epochs": 3, "batch_size": 16, "resume": True, "best": Best("loss"), "callbacks": callbacks}
    arguments |= {"ckpt_dir": f"{root}/checkpoints", "log_dir": f"{root}/logs"}
    return quiet_fit(model or Net(stateful=True), DATA, TEST, optimizer or optax.adam(0.03), **arguments | changes)


def test_a_crashed_run_resumes_bit_for_bit_and_its_logs_have_each_step_once(url):
    name = "a [1]* é#%20"
    with pytest.raises(Crash):
        train(url, crash_at(6), log_name=name)
    assert load_run(f"{url}/logs").status == "failed"
    run, unbroken = train(url, log_name=name), train("local")
    assert_same((run.model, run.optimizer), (unbroken.model, unbroken.optimizer))
    assert_same(load_ckpt(Net(stateful=True), f"{url}/checkpoints"), load_ckpt(Net(stateful=True), unbroken.ckpt_dir))
    for path in (f"{url}/logs/", f"{url}/checkpoints", run.log_dir, str(run.ckpt_dir)):
        read = load_run(path)
        assert (read.history, read.best, read.log_dir) == (unbroken.history, run.best, run.log_dir)
    with buckets.downloaded(run.log_dir) as logs:
        assert scalars(logs)["test/loss"] == scalars(unbroken.log_dir)["test/loss"]
    with buckets.downloaded(run.best.path) as best:
        kernel = ocp.StandardCheckpointer().restore(best)["head"]["kernel"]
    np.testing.assert_array_equal(kernel, load_ckpt(Net(stateful=True), run.best.path).head.kernel[...])
    folders = {name.partition("/")[0] for name in buckets.sizes_under(run.ckpt_dir) if "/" in name}
    assert folders == {".lock-holders", run.best.path.name, "resume-00000006", "resume-00000012"}
    assert sorted(path.name for path in Path().iterdir()) == ["local"]


@pytest.mark.parametrize("remote", ["ckpt_dir", "log_dir"])
def test_one_folder_may_be_local_and_the_other_in_a_bucket(url, remote):
    run = train("local", **{remote: url})
    for path in (run.ckpt_dir, run.log_dir):
        read = load_run(path)
        assert (read.history, read.best, read.ckpt_dir, read.log_dir) == (
            run.history,
            run.best,
            run.ckpt_dir,
            run.log_dir,
        )


@pytest.mark.parametrize("frozen_by", ["wrt", pytest.param("a zero update", marks=pytest.mark.release)])
def test_frozen_weights_are_stored_once_and_a_downloaded_run_loads(url, frozen_by):
    def build():
        return nnx.Sequential(Net(outputs=512, width=512), Net(inputs=512, width=2))

    model, head = build(), nnx.All(nnx.Param, lambda path, _: path[1] == 1)
    if frozen_by == "wrt":
        optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=head)
    else:
        optimizer = optax.selective_transform(
            optax.sgd(0.01), freeze_mask=lambda p: nnx.map_state(lambda k, _: k[1] == 0, p)
        )
    run = train(
        url, Checkpoint(every=1, keep=3), model=model, optimizer=optimizer, num_epochs=5, best=Best("loss", keep=2)
    )
    copies = 1 if frozen_by == "wrt" else 2  # the first checkpoint cannot know yet that they stay the same
    assert sum(objects(f"{url}/checkpoints").values()) < (copies + 0.5) * sum(x.nbytes for x in weights(model).values())
    assert_same(load_ckpt(build(), run.ckpt_dir, which="last"), model)
    with buckets.downloaded(run.ckpt_dir) as copy:
        assert_same(load_ckpt(build(), copy, which="last"), model)
        shutil.rmtree(copy / "frozen")
        with pytest.raises(ValueError, match="copy the whole run"):
            load_ckpt(build(), copy, which="last")


def test_saving_again_keeps_the_users_objects_and_a_failure_at_any_request_loses_nothing(url, monkeypatch):
    save_ckpt(Net(seed=1), url)
    buckets.write(files.as_path("url", url) / "vocab.json", b"mine")
    whole, seed = len(objects(url)), 1

    def failing(function, left):
        def call(*arguments):
            if ".partial" not in str(arguments[0]) and next(left, None) is None:
                raise ConnectionError
            return function(*arguments)

        return call

    for requests in (0, 1, 6, 12, 13, 15, 24, 99):
        with monkeypatch.context() as patch:
            left = iter(range(requests))
            for name in ("write", "upload", "delete"):
                patch.setattr(buckets, name, failing(getattr(buckets, name), left))
            try:
                save_ckpt(Net(seed=seed + 1), url)
            except ConnectionError:
                assert requests < 99
        loaded = weights(load_ckpt(Net(), url))
        seed += any((loaded[key] != value).any() for key, value in weights(Net(seed=seed)).items())
        assert_same(loaded, weights(Net(seed=seed)))
    assert 2 < seed < 9 and len(objects(url)) == whole and objects(url)["vocab.json"] == 4


def test_other_kinds_of_checkpoint_load_from_a_bucket(url):
    root = files.as_path("url", url)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("plain/7").absolute(), nnx.state(Net(seed=1)))
    shutil.copytree(ROOT / "tests/checkpoint/formats/v1", "v1")
    for file in (path for path in Path().rglob("*") if path.is_file()):
        buckets.upload(file, root / file.as_posix())
    assert_same(load_ckpt(Net(), f"{url}/plain"), Net(seed=1))
    assert_same(load_ckpt(Net(stateful=True), f"{url}/v1"), load_ckpt(Net(stateful=True), "v1"))
    save_ckpt(Net(seed=2), f"{url}/model.safetensors")
    assert_same(load_ckpt(Net(), f"{url}/model.safetensors"), Net(seed=2))


def test_a_damaged_object_is_named_and_the_run_falls_back(url):
    with pytest.raises(Crash):
        train(url, Checkpoint(every=1, keep=2), crash_at(6))
    point = load_run(f"{url}/checkpoints").ckpt_dir / "resume-00000006"
    buckets.write(point / "model.head.bias/0", bytes(12))
    with pytest.raises(ValueError, match=r"model\.head\.bias/0 has changed"):
        load_ckpt(Net(stateful=True), point)
    with pytest.warns(UserWarning, match="Falling back to the earlier step-00000004"):
        assert_same(train(url).model, train("local").model)


def test_a_sweep_does_each_run_once(url):
    built = []

    def sweep(root, rates):
        def build(hparams):
            built.append(hparams)
            return Net(stateful=True), optax.adam(hparams["lr"])

        arguments = {"ckpt_dir": root, "log_dir": root, "num_epochs": 1, "batch_size": 16, "progress": False}
        return nnxfit.sweep(build, {"lr": rates}, DATA, TEST, **arguments).rows

    sweep(url, [0.01])
    rows = sweep(url, [0.01, 0.03])
    assert len(built) == 2 and rows == sweep("local", [0.01, 0.03])


def test_a_living_writer_keeps_its_run_and_a_dead_ones_is_taken_over(url, monkeypatch):
    monkeypatch.setattr(locks, "SECONDS_BETWEEN_RENEWALS", 0.5)
    with pytest.raises(Crash):
        train(url, crash_at(6))
    run = load_run(f"{url}/checkpoints").ckpt_dir
    held = locks.lock_run(run)
    with pytest.raises(RuntimeError, match="another process is writing it"):
        train(url)
    held.release()
    buckets.write(run / ".lock", b"left by a process that was killed")
    taken_over = Callback(lambda _: buckets.write(run / ".lock-holders/4", b"released"), every=Period(steps=7))
    with pytest.raises(OSError, match="Another process has taken over"):
        train(url, taken_over)
    assert train(url).step == 12


def test_a_lost_lease_stays_lost_and_its_late_renewal_harms_nobody(url, proxy, short_leases):
    cut_off, landed = locks.lock_run(place(url, proxy)), threading.Event()
    may_land = threading.Event()

    def delay_writes(method, path, forward):
        if method != "PUT":
            return forward()
        may_land.wait(60)
        reply = forward()
        landed.set()
        return reply

    proxy.answer = delay_writes
    time.sleep(0.3)
    second = locks.lock_run(place(url))
    may_land.set()
    assert landed.wait(60)
    locks.require_lease(place(url), second.lease)
    for end_of_another in (second.release, lambda: locks.lock_run(place(url)).release(), lambda: None):
        with pytest.raises(locks.LockLostError):
            locks.require_lease(place(url), cut_off.lease)
        end_of_another()
    last = locks.lock_run(place(url))
    cut_off.release()
    locks.require_lease(place(url), last.lease)
    last.release()


def test_a_job_that_loses_its_lease_during_a_save_uploads_no_more(url):
    arrays, asked = {("w",): shards_of(np.ones(3))}, []

    def lost_after_the_start():
        asked.append(None)
        if len(asked) > 1:
            raise locks.LockLostError

    with pytest.raises(locks.LockLostError):
        writer.write(place(url), arrays, {"kind": "model", "step": 0}, guard=lost_after_the_start)
    assert list(objects(url)) == [in_bucket.JOURNAL]


def test_of_several_jobs_that_find_a_dead_lease_one_gets_it(url, monkeypatch):
    monkeypatch.setattr(locks, "SECONDS_BETWEEN_RENEWALS", 0.5)
    buckets.write(place(url) / ".lock-holders/9", b"left by a process that was killed")
    (winner,) = filter(None, in_parallel(locks.try_lock, [place(url) / ".lock"] * 4))
    assert locks.is_held(place(url)) is None
    winner.release()


def test_a_lease_of_an_earlier_release_is_respected_and_then_ended(url, short_leases):
    lease, stop = place(url) / ".lock", threading.Event()

    def renew():
        while not stop.wait(0.01):
            buckets.write(lease, b"token %d" % time.monotonic_ns())

    buckets.write(lease, b"token")
    renewing = in_background(renew, "earlier")
    assert locks.try_lock(lease) is None
    stop.set()
    renewing.result()
    locks.try_lock(lease).release()
    assert buckets.read(lease) and not buckets.read(lease).startswith(b"token")  # its holder looks for its token


def test_after_ctrl_c_a_release_does_not_wait_for_a_silent_server(url, proxy):
    lock, may_answer = locks.lock_run(place(url, proxy)), threading.Event()
    proxy.answer = lambda method, path, forward: may_answer.wait(60) and forward()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        raise KeyboardInterrupt
    assert time.monotonic() - start < 2
    may_answer.set()
    lock.release()


@pytest.mark.parametrize(
    ("status", "code"),
    [(412, "PreconditionFailed"), (412, None), (409, "ConditionalRequestConflict"), (500, "InternalError")],
)
@pytest.mark.parametrize("truth", ["stored", "dropped", "taken"])
def test_a_conditional_write_is_right_whatever_its_first_reply(url, proxy, status, code, truth):
    def fail_once(method, path, forward):
        proxy.answer = lambda method, path, forward: forward()
        if truth == "stored":
            forward()
        return error_reply(status, code)

    if truth == "taken":
        buckets.create(place(url), b"theirs")
    proxy.answer = fail_once
    with pytest.raises(FileExistsError) if truth == "taken" else contextlib.nullcontext():
        buckets.create(place(url, proxy), b"ours")
    assert buckets.read(place(url)) == (b"theirs" if truth == "taken" else b"ours")


@pytest.mark.parametrize(
    ("status", "code", "is_refusal"),
    [
        (403, "AccessDenied", True),
        (403, "QuotaExceeded", True),
        (401, None, True),
        (400, "InvalidToken", True),
        (404, "NoSuchBucket", True),
        (501, "NotImplemented", True),
        (400, "RequestTimeout", False),
        (429, None, False),
        (500, "InternalError", False),
        (502, None, False),
    ],
)
def test_a_refusal_is_told_from_an_outage(url, proxy, status, code, is_refusal):
    proxy.answer = lambda *request: error_reply(status, code)
    with pytest.raises(OSError) as caught:
        files.require_writable(place(url, proxy), "")
    assert buckets.is_refusal(caught.value) == is_refusal


def test_wrong_credentials_are_refused_and_a_closed_port_is_not(url, server):
    (gone := Proxy(server)).close()
    wrong = [place(url, key="made-up", secret="wrong"), place(url, key="made-up"), place(url, anon=True)]
    for path in [*wrong, place("s3://no bucket/x"), closed := place(url, gone)]:
        with pytest.raises(OSError) as caught:
            buckets.write(path, b"")
        assert buckets.is_refusal(caught.value) == (path is not closed), caught.value


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_a_connection_that_drops_in_a_save_gives_an_os_error(url, proxy, monkeypatch, name):
    from botocore.exceptions import EndpointConnectionError

    def drop(*arguments, **options):
        raise EndpointConnectionError(endpoint_url=proxy.url)

    path = place(url, proxy) / name
    for request in ("pipe_file", "info", *(("put_file", "find", "ls") if name == "model" else ())):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Could not connect"):
            patch.setattr(path.fs, request, drop)
            save_ckpt(Net(), path) if request != "info" else load_ckpt(Net(), path)


def with_a_frozen_base(root, *callbacks):
    model = nnx.Sequential(Net(outputs=64, width=64), Net(inputs=64, width=2))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.All(nnx.Param, lambda path, _: path[1] == 1))
    return train(root, Checkpoint(every=1, keep=1), *callbacks, model=model, optimizer=optimizer, num_epochs=2)


def assert_goes_on_as_if_unbroken(root):
    run, unbroken = with_a_frozen_base(root), with_a_frozen_base("unbroken")
    assert_same((run.model, run.optimizer), (unbroken.model, unbroken.optimizer))
    assert load_run(f"{root}/logs").history == unbroken.history and len(files.names_in(run.ckpt_dir.parent)) == 1
    for which in ("best", "last"):
        expected = weights(load_ckpt(unbroken.model, unbroken.ckpt_dir, which=which))
        assert_same(load_ckpt(run.model, run.ckpt_dir, which=which), expected)
    folders = {name.partition("/")[0] for name in files.files_under(run.ckpt_dir) if "/" in name}
    assert folders - {".lock-holders", "frozen"} == {"resume-00000006", *checkpoints(unbroken.ckpt_dir)}
    return run


def test_a_run_that_is_killed_in_a_bucket_resumes_on_a_disk(url):
    with pytest.raises(Crash):
        with_a_frozen_base(url, crash_at(6))
    run = load_run(f"{url}/checkpoints").ckpt_dir
    point, names = SavedCheckpoint(run / "step-00000004"), ["_METADATA", "model.x/0"]
    arrays = {path: shards_of(array) for path, array in point.read(dict.fromkeys(point.types)).items()}
    about = {key: value for key, value in point.about.items() if key != "frozen"}
    writer.write(point.folder, arrays, about, point.history())
    assert "prefix" in SavedCheckpoint(point.folder).about and SavedCheckpoint(run / "resume-00000006").frozen
    in_bucket.begin(run / "best-00000007", names)
    buckets.write(run / "best-00000007/_METADATA", b"{}")
    buckets.write(run / ".lock", b"a lease of an earlier release")
    buckets.write(run / "frozen/notes.txt", b"mine")
    with buckets.downloaded(place(url)) as copy:
        shutil.copytree(copy, "disk")
    assert locks.is_held(Path("disk/checkpoints", run.name)) is False
    resumed = assert_goes_on_as_if_unbroken("disk")
    kept = weights(load_ckpt(resumed.model, resumed.ckpt_dir, which="last"))
    for name in checkpoints(resumed.ckpt_dir):
        if name.startswith(("best", "resume")):
            writer.remove(resumed.ckpt_dir / name)
    assert checkpoints(resumed.ckpt_dir) == [".lock-holders", "frozen", "step-00000008"]
    assert files.names_in(resumed.ckpt_dir / "frozen") == ["notes.txt"]
    assert_same(load_ckpt(resumed.model, resumed.ckpt_dir, which="last"), kept)


def test_a_run_that_is_killed_on_a_disk_resumes_in_a_bucket(url):
    with pytest.raises(Crash):
        with_a_frozen_base("disk", crash_at(6))
    run = load_run("disk/checkpoints").ckpt_dir
    (run / ".lock").touch()
    shutil.copytree(run / "step-00000004", files.draft_beside(run / "step-00000008") / "step-00000008")
    shutil.copytree(run / "step-00000004", run / ".step-00000002.removed")
    (run / "resume-00000006").rename(run / ".resume-00000006.replaced")
    upload("disk", url)
    shutil.rmtree("disk")
    writer.tidy(place(url) / "checkpoints" / run.name)
    assert SavedCheckpoint(place(url) / "checkpoints" / run.name / "resume-00000006").step == 6
    start = time.monotonic()
    locks.lock_run(place(url) / "checkpoints" / run.name).release()
    assert time.monotonic() - start < 10  # a lock file is no lease to wait for
    assert_goes_on_as_if_unbroken(url)


def test_a_save_waits_for_a_server_that_is_down_or_fails_clearly(url, server, monkeypatch):
    def outage(seconds):
        def begin(run):
            if run.step == 6:
                assert run.best
                server.stop()
                if seconds:
                    threading.Timer(seconds, server.start).start()

        return Callback(begin, every=Period(steps=6))

    unbroken = train("local")
    with pytest.warns(UserWarning, match="Trying again"):
        run = train(f"{url}/short", Checkpoint(every=1), outage(6))
    assert_same(load_ckpt(Net(stateful=True), run.ckpt_dir, which="last"), unbroken.model)

    monkeypatch.setattr(store, "SECONDS_OF_RETRIES", 0)
    try:
        with pytest.raises(OSError, match=r"Could not write a checkpoint in s3://.*Earlier checkpoints are intact"):
            train(f"{url}/long", Checkpoint(every=1), outage(None))
        for call in (lambda: train(f"{url}/long"), lambda: load_ckpt(Net(), f"{url}/long", missing_ok=True)):
            with pytest.raises(Exception, match="connect"):  # and never "there is no run yet"
                call()
    finally:
        server.start()
    monkeypatch.setattr(locks, "SECONDS_BETWEEN_RENEWALS", 0.2)
    assert_same(train(f"{url}/long").model, unbroken.model)


def test_mistakes_in_a_url_are_named_before_any_training(url):
    for path, error, message in [
        ("s3://No_Bucket/runs", OSError, "Cannot write under s3://No_Bucket"),
        (Path(url), ValueError, "drops a slash"),
        ("ftp://127.0.0.1/runs", ValueError, "s3:// or gs://"),
        (f"{url}/a::b", ValueError, "can hold no '::'"),
    ]:
        with pytest.raises(error, match=message):
            train("local", ckpt_dir=path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_ckpt(Net(), f"{url}/typo")
    script = f"import sys, nnxfit; sys.modules['s3fs'] = None; nnxfit.load_run({url!r})"
    assert "extra 'buckets'" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
