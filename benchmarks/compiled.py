"""The tables of `accelerator.py --compile`: what the programs for an H100 hold and do, and which targets they meet."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import hlo
import jax
from compiled_steps import CARD_BYTES, ENVIRONMENT, Setup, bare_step, step_of_fit
from flax import nnx
from harness import in_new_process, print_header, print_row
from jobs import ACCELERATOR, Kind, RandomTexts, made_up

from nnxfit._engine.memory import Needs

MARGIN = 1.05
LLAMA_3_8B = {"depth": 32, "width": 4096, "mlp_width": 14_336, "heads": 32, "key_heads": 8}
TEXTS = RandomTexts(length=4096, vocabulary=128_256)
JOBS = ACCELERATOR | {
    "gpt-remat": replace(ACCELERATOR["gpt"], model="GPT2WithRemat"),
    "llama": made_up("Llama", TEXTS, steps=1, batch_size=1, kind=Kind.ACCELERATOR, adapters_only=True, **LLAMA_3_8B),
}


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Of one program, on each device."""

    needs: Needs
    updated: int
    donated: int
    transfers: int
    open_loops: int
    collectives: Counter[str]
    own_share: float  # of the model's parameters
    gathered_share: float
    logits_share: float | None  # the largest array, as a share of a language model's logits for the whole batch

    @property
    def memory(self):
        return sum(self.needs)


def facts_of(make_step, job, cards):
    setup = Setup.of(job, cards)
    params = jax.tree.leaves(nnx.state(setup.model, nnx.Param))
    total = sum(x.size for x in params)
    own = sum(math.prod(x.sharding.shard_shape(x.shape)) if x.sharding else x.size for x in params)
    program = make_step(setup)
    module = hlo.Module(program.as_text())
    logits = setup.batch[1].size * job.data.vocabulary if isinstance(job.data, RandomTexts) else None
    return Facts(
        needs=Needs.of(program),
        updated=len(jax.tree.leaves(program.args_info[0][0])),
        donated=module.overwritten_inputs,
        transfers=module.transfers_to_host(),
        open_loops=module.loops_of_unknown_length(),
        collectives=module.collectives(),
        own_share=own / total,
        gathered_share=module.most_gathered({x.size for x in params}) / total,
        logits_share=logits and module.largest_array() / logits,
    )


def misses(ours, bare, cards):
    targets = {
        f"memory within {MARGIN}x of bare JAX's": ours.memory <= MARGIN * bare.memory,
        "fits the card": ours.memory <= min(CARD_BYTES, 80e9),
        "every updated array is donated": ours.donated == ours.updated,
        "no transfer to the host": not ours.transfers,
        "no loop of unknown length": not ours.open_loops,
        "the bare step's kinds of collectives": ours.collectives.keys() == bare.collectives.keys(),
        f"collectives within {MARGIN}x of bare JAX's": ours.collectives.total() <= MARGIN * bare.collectives.total(),
        "no device holds the whole model": cards == 1 or ours.own_share + ours.gathered_share < 1,
        "no device holds the whole batch's logits": cards == 1 or (ours.logits_share or 0) < 1,
    }
    return [target for target, is_met in targets.items() if not is_met]


def print_memory(results):
    titles = "fit, GiB", "bare JAX, GiB", "ratio", "updated arrays donated", "transfers to the host"
    print_header("model", "cards", *titles, "loops of unknown length")
    for case, (ours, bare) in results.items():
        memory = f"{ours.memory / 2**30:.2f}", f"{bare.memory / 2**30:.2f}", f"{ours.memory / bare.memory:.2f}x"
        print_row(*case, *memory, f"{ours.donated} of {ours.updated}", ours.transfers, ours.open_loops)


def print_sharding(results):
    sharded = {name: pair for (name, cards), pair in results.items() if cards > 1}
    kinds = [kind for kind in hlo.COLLECTIVES if any(x.collectives[kind] for pair in sharded.values() for x in pair)]
    shares = "own parameters", "gathered at once", "largest array / all logits"
    print_header("model", "step", *(f"{kind}, MiB" for kind in kinds), *shares)
    for name, pair in sharded.items():
        for step, facts in zip(("fit", "bare JAX"), pair, strict=True):
            moved = (f"{facts.collectives[kind] / 2**20:,.1f}" for kind in kinds)
            shares = facts.own_share, facts.gathered_share, facts.logits_share
            print_row(name, step, *moved, *("" if share is None else f"{share:.1%}" for share in shares))


def report(names):
    """Prints the tables for these jobs, or for all, and tells whether every target is met."""
    results = {
        (name, cards): [
            in_new_process(facts_of, step, JOBS[name], cards, env=ENVIRONMENT) for step in (step_of_fit, bare_step)
        ]
        for name in names or JOBS
        for cards in (1, 8)
    }
    print(f"Compiled for an H100 with JAX {jax.__version__}, and not run.")
    print_memory(results)
    print_sharding(results)
    missed = [
        f"Missed by {name} on {cards}: {target}."
        for (name, cards), pair in results.items()
        for target in misses(*pair, cards)
    ]
    print("", *missed or ["Every target is met."], sep="\n")
    return not missed
