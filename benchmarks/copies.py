"""Plants altered copies among real photos, and counts what the edge's search finds.

python benchmarks/copies.py --data CIFAR [--sheet others.png]. It needs scikit-image, for its photos.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import skimage
from PIL import Image

from alterations import COPIES, LOOK_ALIKES, as_jpeg, with_noise
from speed import cifar
from splitaudit_common.pictures.signatures import signatures_of, thumbnail_of
from splitaudit_edge.likeness import Pictures, outlines_of

TILE = (160, 120)
PHOTOS = ("astronaut", "camera", "chelsea", "coffee", "coins", "hubble_deep_field", "ihc", "moon")
PHOTOS += ("motorcycle_left", "page", "retina", "rocket", "text", "brick", "cell", "clock_motion")


def searcher(images):
    """Returns a function that gives the positions of the copies and the look-alikes of one of the images."""
    signatures = signatures_of([thumbnail_of(image) for image in images])
    pictures = Pictures(outlines_of(signatures), signatures.__getitem__, images.__getitem__)

    def search(position):
        found = next(pictures.like(signatures[position : position + 1], np.array([position])), ([], []))
        return [set(np.asarray(kind).tolist()) - {position} for kind in found]

    return search


def plant(name, images, originals, random):
    """Prints a row for each alteration. Returns the other images that matched, each after its original."""
    kinds = (*COPIES, *LOOK_ALIKES)
    planted = [alter(images[original], random) for original in originals for alter in kinds]
    search, as_copy, as_look_alike, others = searcher([*images, *planted]), [], [], []
    for number, original in enumerate(originals):
        copies, look_alikes = search(original)
        own = range(len(images) + number * len(kinds), len(images) + (number + 1) * len(kinds))
        as_copy.append([position in copies for position in own])
        as_look_alike.append([position in look_alikes for position in own])
        others += [
            (original, other, other in copies) for other in copies | look_alikes if other < len(images)
        ]
    for alter, copies, look_alikes in zip(kinds, np.mean(as_copy, 0), np.mean(as_look_alike, 0), strict=True):
        print(f"| {name} | {alter.__name__.replace('_', ' ')} | {copies + look_alikes:.1%} | {copies:.1%} |")
    matched, copies = len({original for original, _, _ in others}), sum(is_copy for _, _, is_copy in others)
    print(f"| {name} | {matched} of {len(originals)} matched {len(others)} other images | | {copies} |")
    return [(images[original], images[other]) for original, other, _ in others]


def large_photos():
    """Returns scikit-image's photos, and tiles of them that do not overlap."""
    files = [next(Path(skimage.data.data_dir).glob(f"{name}.*")) for name in PHOTOS]
    photos = [Image.open(file).convert("RGB") for file in files]
    tiles = [
        photo.crop((left, top, left + TILE[0], top + TILE[1]))
        for photo in photos
        for left in range(0, photo.width - TILE[0] + 1, TILE[0])
        for top in range(0, photo.height - TILE[1] + 1, TILE[1])
    ]
    return photos, [tile for tile in tiles if np.asarray(tile.convert("L").resize((16, 16))).std() >= 4]


def fixed_cameras(backgrounds, visitors, random):
    """Films visitors before each background, and erases some frames. No other frame may be a copy."""
    print(
        "\n| Visitor's height | Frames | Erased frames | Others taken for copies | For look-alikes |"
        "\n|--:|--:|--:|--:|--:|"
    )
    for height, count in itertools.product((0.4, 0.15, 0.05), (3, 10, 150)):
        totals = np.zeros(3, int)
        for background in backgrounds:
            background, frames = background.resize((320, 240)), []
            size = (round(240 * height / 2), round(240 * height))
            for visitor in random.choice(len(visitors), count, replace=False):
                frame = background.copy()
                frame.paste(
                    visitors[visitor].resize(size), (150 + random.randint(20), 110 + random.randint(20))
                )
                frames.append(as_jpeg(with_noise(frame, random, 2), 85))
            search = searcher([*frames, *visitors[:2000]])
            for erased in range(min(count, 10)):
                totals += [1, *map(len, search(erased))]
        print(f"| {height:.0%} | {count} | {' | '.join(f'{total:,}' for total in totals)} |")


def contact_sheet(pairs, path, across=12):
    sheet = Image.new("RGB", (across * 136, -(-len(pairs) // across) * 70), "white")
    for number, pair in enumerate(pairs):
        for side, image in enumerate(pair):
            sheet.paste(image.resize((64, 64)), (number % across * 136 + side * 65, number // across * 70))
    sheet.save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--originals", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sheet", type=Path, help="draws each other match beside its original")
    given = parser.parse_args()
    random = np.random.RandomState(given.seed)
    small = [Image.fromarray(pixels) for part in cifar.read(given.data, 1) for pixels in part.pixels]
    photos, tiles = large_photos()
    print("| Among | Alteration | Found | As a copy |\n|---|---|--:|--:|")
    others = plant(
        "CIFAR-10", small, random.choice(len(small), given.originals, replace=False).tolist(), random
    )
    others += plant("Larger photos", [*photos, *tiles], range(len(photos) + len(tiles)), random)
    if given.sheet:
        contact_sheet(others, given.sheet)
    fixed_cameras(photos[:8], small, random)


if __name__ == "__main__":
    main()
