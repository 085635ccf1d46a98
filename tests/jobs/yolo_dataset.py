"""Writes a tiny detection data set of coloured boxes, for `yolo train data=FOLDER/data.yaml`."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue"]
SIDE = 160

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--samples", type=int, default=64, help="in each of the two splits")
args = parser.parse_args()

draws = random.Random(0)
for split in ("train", "val"):
    images, labels = args.folder / "images" / split, args.folder / "labels" / split
    images.mkdir(parents=True, exist_ok=True)
    labels.mkdir(parents=True, exist_ok=True)
    for index in range(args.samples):
        image = Image.new("RGB", (SIDE, SIDE), "grey")
        lines = []
        for _ in range(draws.randint(1, 3)):
            kind = draws.randrange(len(COLOURS))
            x, y = draws.uniform(0.25, 0.75), draws.uniform(0.25, 0.75)
            width, height = draws.uniform(0.15, 0.4), draws.uniform(0.15, 0.4)
            corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            ImageDraw.Draw(image).rectangle([SIDE * corner for corner in corners], fill=COLOURS[kind])
            lines.append(f"{kind} {x:.4f} {y:.4f} {width:.4f} {height:.4f}\n")
        image.save(images / f"{index}.jpg")
        (labels / f"{index}.txt").write_text("".join(lines))

# JSON is valid YAML.
description = {
    "path": str(args.folder.resolve()),
    "train": "images/train",
    "val": "images/val",
    "names": COLOURS,
}
(args.folder / "data.yaml").write_text(json.dumps(description))
