"""Cuts real photographs into a folder like ImageNet's: 500x375 JPEGs, with a class for each photograph.

The photographs are the nature set of Debian's mate-backgrounds package, which is unpacked and not installed.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

WIDTH, HEIGHT = 500, 375
PER_CLASS = 40


def cut(path: Path, folder: Path, rng: random.Random) -> None:
    photo = Image.open(path).convert("RGB")
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(PER_CLASS):
        width = rng.randint(photo.width // 3, min(photo.width, photo.height * WIDTH // HEIGHT))
        height = width * HEIGHT // WIDTH
        left, top = rng.randint(0, photo.width - width), rng.randint(0, photo.height - height)
        crop = photo.resize((WIDTH, HEIGHT), box=(left, top, left + width, top + height))
        crop.save(folder / f"{index}.JPEG", quality=92)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        unpack = "apt-get -qq download mate-backgrounds && dpkg -x *.deb ."
        if subprocess.run(unpack, shell=True, cwd=scratch, check=False).returncode != 0:
            sys.exit("cannot fetch mate-backgrounds: run `apt-get update`, or name a folder with --photos")
        for path in sorted(Path(scratch).rglob("nature/*.jpg")):
            cut(path, folder / path.stem, rng)


if __name__ == "__main__":
    main()
