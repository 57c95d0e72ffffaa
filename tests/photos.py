"""Sites whose edges each have a folder of photos. A photo's pixels follow from its number."""

import json
import runpy

import numpy as np
import torch
from PIL import Image

import splitaudit
from rig import Rig, png
from splitaudit.provision.inventory import free_addresses
from support import FIXTURES

CODE = FIXTURES / "user_project" / "cameras.py"
FAST = {"epochs": 2, "batch_size": 8, "learning_rate": 0.03}
TESTS = range(900, 930)


def pixels(number):
    pattern = np.random.RandomState(number % 3).uniform(60, 200, (4, 4)).repeat(2, 0).repeat(2, 1)
    return (pattern + np.random.RandomState(number).normal(0, 30, (8, 8))).clip(0, 255).astype(np.uint8)


def path_of(number, name=None, split="train"):
    return f"{split}/c{number % 3}/{name or number}.png"


def base_file(path, classes=3):
    torch.manual_seed(7)
    torch.save(runpy.run_path(CODE)["net"](classes).state_dict(), path)
    return path


class Cameras(Rig):
    """`held` gives the numbers of each edge's training photos. They all have the same test photos.

    With a `suffix`, an edge reads the file of its name with that suffix, and not its folder.
    """

    def __init__(self, root, held, tests=TESTS, dialling=(), replicas=1, suffix="", runtimes=None, **setup):
        self.root = root
        for edge, numbers in held.items():
            for label in range(3):
                (root / edge / "train" / f"c{label}").mkdir(parents=True, exist_ok=True)
            self.save(edge, *numbers)
            self.save(edge, *tests, split="test")
        server, *others = free_addresses(len(held) + 1)
        lines = [f'[server]\naddress = "{server}"\nreplicas = {replicas}']
        for edge, address in zip(held, others, strict=True):
            lines.append(f'[[edges]]\nname = "{edge}"\ndata = {json.dumps(str(root / (edge + suffix)))}')
            lines += [] if edge in dialling else [f'address = "{address}"']
            lines += [f'runtime = "{runtimes[edge]}"'] if edge in (runtimes or {}) else []
        (root / "hosts.toml").write_text("\n".join(lines))
        setup.setdefault("runtime", "torch")  # This spares each node the seconds of an export to ONNX.
        splitaudit.init(
            root / "site", splitaudit.Setup(model=f"{CODE}:net", cut="b", **setup), root / "hosts.toml"
        )
        super().__init__(root / "site")

    def save(self, edge, *numbers, name=None, split="train"):
        for number in numbers:
            (path := self.root / edge / path_of(number, name, split)).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(png(pixels(number)))

    def restart(self, *names):
        self.kill(*names)
        self.start(*names)

    def holding(self, number):
        """The nodes that have its pixels in some file."""
        files = (path for path in self.folder.glob("*/store/**/*") if path.is_file())
        content = pixels(number).tobytes()
        return {path.relative_to(self.folder).parts[0] for path in files if content in path.read_bytes()}

    def stored(self):
        return {path.stem for path in self.folder.glob("*/store/states/*")}

    def checked(self, receipt, **how):
        found = splitaudit.check(receipt, self.folder / "ca.pem", **how)
        assert found.intact, found.problem
        return found


def twin_version(root, held, *steps):
    """The id that a site with just these photos comes to. Each step is given the site."""
    with Cameras(root, held) as twin:
        for step in steps:
            step(twin)
        return twin.site.attest().version


def scene(number, side=64):
    """A colour picture with detail at every scale, as a photo has."""
    random, layers = np.random.RandomState(number), []
    for cells in (3, 6, 12):
        coarse = random.uniform(0, 255, (cells, cells, 3)).astype(np.uint8)
        layers.append(np.asarray(Image.fromarray(coarse).resize((side, side), Image.BICUBIC)))
    return Image.fromarray(np.mean(layers, 0).astype(np.uint8))


def put(image, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, **options)
    return file


def retouched(number):
    """The photo with its top painted over, so that it is neither a copy nor a look-alike."""
    return np.concatenate([255 - pixels(number)[:3], pixels(number)[3:]])
