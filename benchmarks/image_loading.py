"""The time from a folder of JPEGs to batches of 224 x 224, beside a PyTorch DataLoader with Pillow.

Both decode each file, cut out a random part, resize it bilinearly, and stack uint8 batches. The second epoch is timed.
"""

import argparse
import math
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import in_new_process, interleaved, print_header, print_row, ratio, spread
from PIL import Image

SIZE, BATCH = 224, 64


def write_photographs(folder, count):
    """Parts of scikit-learn's two photographs, at ImageNet's usual size."""
    from sklearn.datasets import load_sample_images

    photos, rng = [Image.fromarray(each) for each in load_sample_images().images], np.random.default_rng(0)
    for i in range(count):
        left, top = rng.integers(140), rng.integers(52)
        Path(folder, str(i % 2)).mkdir(exist_ok=True)
        photos[i % 2].crop((left, top, left + 500, top + 375)).save(Path(folder, str(i % 2), f"{i}.jpg"), quality=90)


def random_crop(image, rng):
    side = min(image.size) * math.sqrt(rng.uniform(0.25, 1))
    left, top = (rng.uniform(0, whole - side) for whole in image.size)
    return image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))


class Photographs:
    def __init__(self, folder):
        self.paths = sorted(Path(folder).rglob("*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return {"image": np.array(random_crop(image, np.random.default_rng())), "label": index % 2}


def milliseconds_an_image(folder, workers):
    """`workers` is the DataLoader's number of processes, or None for nnxfit."""
    if workers is None:
        from nnxfit.data import Batches, image_folder

        batches = Batches(image_folder(folder, transform=random_crop), BATCH)
    else:
        from torch.utils.data import DataLoader

        batches = DataLoader(Photographs(folder), BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(2):
        start = time.perf_counter()
        count = sum(len(batch["image"]) for batch in batches)
    return 1000 * (time.perf_counter() - start) / count


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--images", type=int, default=1024)
    flags.add_argument("--repeats", type=int, default=5)
    args = flags.parse_args()
    cases = {"nnxfit": None, f"DataLoader, {os.cpu_count()} workers": os.cpu_count(), "DataLoader, no workers": 0}
    with tempfile.TemporaryDirectory() as folder:
        write_photographs(folder, args.images)
        results = interleaved(
            lambda name: in_new_process(milliseconds_an_image, folder, cases[name]), cases, args.repeats
        )
    print_header("", "ms an image", "nnxfit's over these")
    for name, values in results.items():
        print_row(name, spread(values), ratio(results["nnxfit"], values))


if __name__ == "__main__":
    main()
