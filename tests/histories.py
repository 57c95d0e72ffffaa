"""A site whose data changes at random, with the test's own account of which step read which record.

A record's number is written in its first two pixels, and survives every alteration. Each edge is started with
a spy that notes those numbers for every batch that a job reads, so the account owes nothing to the rosters.
"""

import json
import random
import shutil
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import splitaudit
from photos import CODE, TESTS, pixels
from rig import Rig, png
from splitaudit.provision.inventory import free_addresses

EDGES = ("gate", "yard")
FACTORY = """
import numpy as np

arrays = dict(np.load({file!r}))


def data(split):
    return list(zip(arrays[f"x_{{split}}"], arrays[f"y_{{split}}"].tolist()))
"""


@dataclass(frozen=True)
class Record:
    number: int
    name: str
    form: int = 0

    @property
    def label(self):
        return self.number % 3

    @property
    def pixels(self):
        image = pixels(self.number)
        image[0, :2] = divmod(self.number, 256)
        image[7, 7] = self.form
        return image


def _write_folder(place, splits):
    shutil.rmtree(place, ignore_errors=True)
    for split, records in splits.items():
        for record in records:
            (path := place / split / f"c{record.label}" / f"{record.name}.png").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(png(record.pixels))
    return place


def _write_npz(place, splits):
    arrays = {f"x_{split}": np.stack([each.pixels for each in records]) for split, records in splits.items()}
    arrays |= {f"y_{split}": [each.label for each in records] for split, records in splits.items()}
    np.savez(file := place.with_suffix(".npz"), **arrays)
    return file


def _write_parquet(place, splits):
    place.mkdir(exist_ok=True)
    for split, records in splits.items():
        columns = {"image": [png(each.pixels) for each in records], "label": [each.label for each in records]}
        pq.write_table(pa.table(columns), place / f"{split}.parquet")
    return place


def _write_factory(place, splits):
    (code := place.with_suffix(".py")).write_text(FACTORY.format(file=str(_write_npz(place, splits))))
    return f"{code}:data"


WRITERS = {"folder": _write_folder, "npz": _write_npz, "parquet": _write_parquet, "factory": _write_factory}


def _spy(notes):
    """Runs in an edge's process."""
    from splitaudit_common.rpc.jobs import RECALIBRATE
    from splitaudit_edge import service, training
    from splitaudit_edge.selection import Selection

    seen, read = set(), Selection.read

    def reading(self, rows):
        batch = read(self, rows)
        seen.update(int(image[0, 0, 0]) * 256 + int(image[0, 1, 0]) for image in batch)
        return batch

    def noting(job, driver, questions):
        seen.clear()
        facts = yield from job(driver, questions)
        with notes.open("a") as file:
            file.write(json.dumps([[each.digest() for each in questions], sorted(seen)]) + "\n")
        return facts

    Selection.read = reading
    training.train = partial(noting, training.train)
    service.JOBS[RECALIBRATE] = partial(noting, service.JOBS[RECALIBRATE])


class History(Rig):
    def __init__(self, root, kind, seed):
        self.root, self.kind, self.random = root, kind, random.Random(seed)
        self._numbers_left = iter(range(1, 800))
        self.held = {edge: [self._new_record() for _ in range(24)] for edge in EDGES}
        server, *others = free_addresses(len(EDGES) + 1)
        lines = [f'[server]\naddress = "{server}"']
        for edge, address in zip(EDGES, others, strict=True):
            source = json.dumps(str(self._write(edge)))
            lines.append(f'[[edges]]\nname = "{edge}"\naddress = "{address}"\ndata = {source}')
        (root / "hosts.toml").write_text("\n".join(lines))
        setup = splitaudit.Setup(model=f"{CODE}:net", cut="b", data=self._write(EDGES[0]))
        splitaudit.init(root / "site", setup, root / "hosts.toml")
        super().__init__(root / "site")

    def start(self, *names, **_):
        for name in names:
            spy = partial(_spy, self.root / f"{name}.reads") if name in EDGES else None
            super().start(name, prepare=spy, wait=False)
        self.wait_until_working()

    def _new_record(self):
        number = next(self._numbers_left)
        return Record(number, f"photo {number}")

    def _write(self, edge):
        tests = [Record(number, str(number)) for number in TESTS]
        return WRITERS[self.kind](self.root / edge, {"train": self.held[edge], "test": tests})

    def id_of(self, number):
        """Returns None for a record that has been removed."""
        for edge, records in self.held.items():
            for row, record in enumerate(records):
                if record.number == number:
                    path = f"train/c{record.label}/{record.name}.png"
                    return f"{edge}:{path if self.kind == 'folder' else row}"
        return None

    def pick(self):
        return self.random.choice([record.number for records in self.held.values() for record in records])

    def change(self, number):
        """Does a few things at once to this record, and perhaps to the data around it. Returns which."""
        edge = next(
            (edge for edge in EDGES if self.id_of(number) and self.id_of(number).startswith(edge)), None
        )
        if edge is None:
            return []
        row = [record.number for record in self.held[edge]].index(number)
        record = self.held[edge].pop(row)
        weights = {"alter": 0.7, "rename": 0.5, "move": 0.3, "remove": 0.1, "add": 0.4, "alter all": 0.15}
        changes = [change for change, weight in weights.items() if self.random.random() < weight]
        if "alter" in changes:
            record = replace(record, form=record.form + 1)
        if "move" in changes:
            edge = EDGES[1 - EDGES.index(edge)]
        if "rename" in changes:
            record = replace(record, name=f"{record.name} again")
            row = self.random.randrange(len(self.held[edge]))
        if "remove" not in changes:
            self.held[edge].insert(row, record)
        if "add" in changes:
            self.held[edge].append(self._new_record())
        if "alter all" in changes:
            self.held[edge] = [replace(each, form=each.form + 1) for each in self.held[edge]]
        for each in EDGES:
            self._write(each)
        return changes

    def records_behind_kept_states(self):
        """Returns the records that any step read from which a state on any node's disk descends."""
        reads = {}
        for line in (line for notes in self.root.glob("*.reads") for line in notes.read_text().splitlines()):
            questions, numbers = json.loads(line)
            for question in questions:
                reads.setdefault(question, set()).update(numbers)
        made = {}
        for node, log in self.site.log().logs.items():
            for entry in (each for each in log if each.event == "derive" and each.parent):
                inputs = entry.inputs("server" if node == "server" else "edge")
                made.setdefault(entry.state, []).append((entry.fact.question.digest(), inputs))
        found, seen, waiting = set(), set(), {path.stem for path in self.folder.glob("*/store/states/*")}
        while waiting := waiting - seen:
            seen.add(state := waiting.pop())
            for question, inputs in made.get(state, ()):
                found |= reads[question]
                waiting |= inputs["edge"] | inputs["server"]
        return found
