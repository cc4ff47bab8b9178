"""The step of `fit` and a bare JAX step, compiled for H100 cards on a machine that needs none. No array has values."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from contenders.nnx_loop import objective
from flax import nnx
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jobs import RandomTexts
from models import in_flax

from nnxfit import Task, fit, fsdp
from nnxfit._base import devices
from nnxfit._engine import layout, state
from nnxfit._engine.program import Program
from nnxfit.models import _pretrained, add_lora
from nnxfit.models._decoder import DecoderConfig, DecoderHead
from nnxfit.models._families.llama import Llama
from nnxfit.models._layers import BlockConfig

RANK = 16
CARD_BYTES = 84_942_979_072
H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {CARD_BYTES}  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
}}
"""
ENVIRONMENT = {
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # With a card, XLA times Triton's products against cuBLAS's. Without one it cannot, and Triton's compile slowly.
    "XLA_FLAGS": "--xla_gpu_enable_triton_gemm=false",
}


class Setup(NamedTuple):
    """What both steps start from. Several cards share the model as `fsdp` does, and each has `job.batch_size` rows."""

    model: nnx.Module
    wrt: type
    tx: optax.GradientTransformation
    batch: tuple
    task: Task
    cards: list
    mesh: Mesh | None

    @staticmethod
    def of(job, count):
        cards = topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{count}").devices
        mesh = Mesh(np.array(cards), ("fsdp",)) if count > 1 else None
        model = abstract_model(job)
        if mesh:
            fsdp(model, mesh)
        if job.adapters_only:
            add_lora(model, rank=RANK, rngs=nnx.Rngs(0))
        return Setup(
            model=model,
            wrt=nnx.LoRAParam if job.adapters_only else nnx.Param,
            tx=optax.adam(job.learning_rate),
            batch=job.data.load(job.batch_size * count)[0],
            task=Task("next_token", shift=False) if isinstance(job.data, RandomTexts) else Task("classes"),
            cards=cards,
            mesh=mesh,
        )


def abstract_model(job):
    if job.model == "Llama":
        return llama(job.data, **job.sizes)
    if job.model == "GPT2WithRemat":
        model = abstract_model(replace(job, model="GPT2"))
        model.blocks = nnx.Sequential(*map(Recomputed, model.blocks.layers))
        return model
    return nnx.eval_shape(lambda: in_flax.build(job))


class Recomputed(nnx.Module):
    def __init__(self, block):
        self.block = block

    def __call__(self, x):
        return nnx.remat(lambda block, x: block(x))(self.block, x)


def llama(data, depth, **sizes):
    """What `pretrained(name, dtype=jnp.bfloat16, remat=True)` builds before it reads the weights."""
    block = BlockConfig(**sizes, activation="silu", norm="rms", biases=(), is_gated=True)
    frequencies = tuple((500_000 ** -np.linspace(0, 1, block.width // block.heads // 2, endpoint=False)).tolist())
    config = DecoderConfig(block=block, vocabulary=data.vocabulary, windows=(None,) * depth, frequencies=frequencies)
    model = nnx.eval_shape(lambda: Llama(config, DecoderHead(is_tied=False), remat=True, rngs=nnx.Rngs(0)))
    _pretrained._narrow(model)  # noqa: SLF001
    return model


def type_of(array, sharding):
    return jax.ShapeDtypeStruct(np.shape(array), jnp.result_type(array), sharding=sharding)


class Compiled(Exception):
    """Carries the program out of `fit`."""


def step_of_fit(setup):
    """Calls `fit`, and stops it once it has compiled its step. Only the devices are pretended."""
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, setup.tx, wrt=setup.wrt), setup.model)

    def stop(program, *arguments, **options):
        start(program, *arguments, **options)
        raise Compiled(program.wait())

    start = Program.__init__
    with (
        mock.patch.object(devices, "place", lambda arrays, shardings: list(map(type_of, arrays, shardings))),
        mock.patch.object(state, "require_concrete"),
        mock.patch.object(layout, "_default_device", lambda: setup.cards[0]),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(Program, "__init__", stop),
    ):
        try:
            fit(
                setup.model,
                [setup.batch],
                None,
                optimizer,
                task=setup.task,
                mesh=setup.mesh,
                ckpt_dir=None,
                log_dir=None,
            )
        except Compiled as compiled:
            return compiled.args[0]


def bare_step(setup):
    """The same model and shardings under one `jax.jit`, with optax's cross-entropy and a donated state."""
    whole = rows = jax.sharding.make_single_device_sharding(setup.cards[0])
    if setup.mesh:
        whole, rows = NamedSharding(setup.mesh, PartitionSpec()), NamedSharding(setup.mesh, PartitionSpec("fsdp"))
    graphdef, *parts = nnx.split(setup.model, setup.wrt, nnx.BatchStat, ...)
    params, statistics, frozen = jax.tree.map(lambda x: type_of(x, x.sharding if devices.mesh_of(x) else whole), parts)
    moments = optax.ScaleByAdamState(count=type_of(np.int32(0), whole), mu=params, nu=params), optax.EmptyState()

    def loss_of(params, statistics, frozen, batch):
        model = nnx.merge(graphdef, params, statistics, frozen, copy=True)
        return objective(model, batch), nnx.state(model, nnx.BatchStat)

    def step(updated, frozen, batch):
        params, statistics, moments = updated
        (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params, statistics, frozen, batch)
        updates, moments = setup.tx.update(grads, moments)
        return (optax.apply_updates(params, updates), statistics, moments), loss

    updated = params, statistics, moments
    jitted = jax.jit(step, donate_argnums=0, out_shardings=(jax.tree.map(lambda x: x.sharding, updated), whole))
    return jitted.lower(updated, frozen, [type_of(x, rows) for x in setup.batch]).compile()
