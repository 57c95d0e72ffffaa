"""However the data changes, no receipt is written while a kept state descends from a step that read it."""

import os

import pytest

from histories import EDGES, WRITERS, History
from splitaudit import InputError, NodeError, Records
from support import long, slow

QUICK = {"epochs": 1, "batch_size": 16, "activate": True, "max_accuracy_drop": 1}
ROUNDS = 3
SEEDS = range(int(os.environ.get("SPLITAUDIT_HISTORIES", "1")))  # For each kind of data.


class Operator:
    """Runs commands, and answers truthfully whatever the site asks."""

    def __init__(self, history):
        self.history, self.requests = history, {}

    def persist(self, command):
        for _ in range(8):
            try:
                return command(self.history.site)
            except (InputError, NodeError) as error:
                if "--accept-loss" in str(error):
                    self.history.site.attest(accept_loss=EDGES)
                elif "erasure relocate" in str(error):
                    self.relocate_all()
                    self.history.site.train(**QUICK)
                else:
                    raise
        raise AssertionError("the site keeps asking")

    def relocate_all(self):
        for name, number in self.requests.items():
            self.history.site.erasure.relocate(name)
            if place := self.history.id_of(number):
                self.history.site.erasure.relocate(name, Records([place]))

    def train(self):
        start = self.history.random.choice([None, "live", "live"])
        self.persist(lambda site: site.train(start, seed=len(self.requests), **QUICK))

    def open(self, name, number):
        self.persist(lambda site: site.erasure.open(name, Records([self.history.id_of(number)])))
        self.requests[name] = number

    def close(self, name):
        done = self.persist(lambda site: site.erasure.run(max_accuracy_drop=1))
        if name in done.open:
            assert "relocate" in done.open[name][0].fix
            self.relocate_all()
            done = self.persist(lambda site: site.erasure.run(max_accuracy_drop=1))
        assert done.closed == (name,), done.open


@slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "folder" else long) for kind in WRITERS]
)
def test_no_kept_state_descends_from_a_step_that_read_an_erased_record(tmp_path, kind, seed):
    with History(tmp_path, kind, f"{kind} {seed}") as history:
        operator, chance = Operator(history), history.random.random
        operator.train()
        assert len(history.records_behind_kept_states()) == 48, "the spy sees nothing"
        for name in (f"request-{number}" for number in range(ROUNDS)):
            number, story = history.pick(), []
            story += history.change(number) + history.change(history.pick())
            if chance() < 0.4:
                operator.train()
                story += ["train", *history.change(number)]
            if not history.id_of(number):
                number = history.pick()
            operator.open(name, number)
            if chance() < 0.6:
                story += ["open", *history.change(number)]
                operator.train()
            operator.close(name)
            assert number not in history.records_behind_kept_states(), story
