"""Write Fashion-MNIST's four IDX files as PNG images, in one folder for each class."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
PARTS = {"train": "train", "test": "t10k"}


def read_idx(path: Path) -> np.ndarray:
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder with train-images-idx3-ubyte.gz and the other three")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    for part, prefix in PARTS.items():
        try:
            images = read_idx(args.source / f"{prefix}-images-idx3-ubyte.gz")
            labels = read_idx(args.source / f"{prefix}-labels-idx1-ubyte.gz")
        except FileNotFoundError as error:
            parser.error(f"{error.filename} does not exist")
        for name in CLASSES:
            (args.output / part / name).mkdir(parents=True, exist_ok=True)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(image).save(args.output / part / CLASSES[label] / f"{index:05}.png")
        print(f"Wrote {len(images):,} images to {args.output / part}")


if __name__ == "__main__":
    main()
