"""What the examples share: finding their data."""

import argparse
from pathlib import Path

import nnxfit

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # from Debian's package dataset-fashion-mnist


def parser(description, data=FASHION_MNIST):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    flags.add_argument("--data", default=data, help="a folder of IDX files, or the name of a TFDS set")
    flags.add_argument("--subset", type=int, help="use only this many examples of each split")
    return flags


def load(args):
    """The training and test sets, as {"image": ..., "label": ...}."""
    is_folder = Path(args.data).is_dir() or Path(args.data).is_absolute()
    splits = nnxfit.data.read_idx(args.data) if is_folder else nnxfit.data.load(args.data)
    return [{name: split[name][: args.subset] for name in ("image", "label")} for split in splits]


def load_with_validation(args):
    """The training, validation and test sets. The second chooses the model, so that the third can be scored once."""
    train, test = load(args)
    return *nnxfit.data.split(train, 0.1, seed=0), test
