"""Times ten models on a CPU, against a plain `nnx.jit` loop and PyTorch, and prints Markdown tables."""

import argparse
import sys

from contenders import Contender, compare, print_comparison
from jobs import REAL_MODELS

ROWS = {
    "nnxfit": [Contender("ours")],
    "nnx.jit loop": [Contender("nnx_loop")],
    "PyTorch": [Contender("torch_loop")],
}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--jobs", nargs="+", choices=REAL_MODELS, default=list(REAL_MODELS))
    flags.add_argument("--contenders", nargs="+", choices=ROWS, default=list(ROWS))
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--torch-python", default=sys.executable, help="if PyTorch is in another environment")
    args = flags.parse_args()
    rows = {name: ROWS[name] for name in args.contenders}
    results = compare(rows, {name: REAL_MODELS[name] for name in args.jobs}, args.repeats, args.torch_python)
    for figure in ("ms a step", "first epoch, s", "seconds"):
        print_comparison(rows, results, figure)


if __name__ == "__main__":
    main()
