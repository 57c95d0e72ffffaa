"""Erasures from a solved head, from the request to the receipt, beside a retrain of twelve epochs."""

import itertools
import sys
import time
from functools import partial

import httpx
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from speed.checkpoints import loaded
from speed.erasures import EPOCHS, RECORDS, site_of
from speed.materials import result_of, seconds_of
from splitaudit.provision.inventory import free_addresses
from splitaudit_common.models.compact import compact_cnn

TURNS = 5


@torch.no_grad()
def _accuracy_of_a_probe(base, train, test):
    model = loaded(compact_cnn, base)
    model.head.fc = torch.nn.Identity()
    (x, y), (tested, truth) = (
        (torch.cat([*map(model, inputs.split(250))]), labels)
        for inputs, labels in (train.tensors(), test.tensors())
    )
    return LogisticRegression(C=10, max_iter=1000).fit(x, y).score(tested, truth)


def _by_command(rig, number):
    (ids := rig.folder / "ids.txt").write_text(
        "\n".join(map(str, range(1 + RECORDS * number, 1 + RECORDS * (number + 1))))
    )
    done = result_of(
        "-m", "splitaudit", "erase", f"r{number}", "--forget-records", ids, "--json", "--site", rig.folder
    )
    assert done["exact"] and done["receipts"] and done["version"] != done["before"]


def _through(service, number):
    name, records = f"r{number}", [*map(str, range(1 + RECORDS * number, 1 + RECORDS * (number + 1)))]
    service.post("/v1/erasures", json={"name": name, "records": records}).raise_for_status()
    service.post("/v1/erasures/run", json={"now": True}).raise_for_status()
    while not service.get(f"/v1/erasures/{name}/receipt").is_success:
        time.sleep(0.05)


def _service_of(rig):
    [address] = free_addresses(1)
    rig.launch("coordinator", "--listen", address, "--erase-every", "0", "--rate", "100000")
    client = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=600)
    while True:
        try:
            client.get("/healthz").raise_for_status()
            break
        except httpx.HTTPError:
            time.sleep(0.2)
    client.headers["Authorization"] = f"Bearer {(rig.folder / '_service' / 'token').read_text().strip()}"
    return client


def against_a_retrain(materials):
    public = np.arange(len(materials.train)) % 5 == 0
    own, base = materials.train.subset(~public), materials.checkpoints.base(materials.train.subset(public))
    (large, _), (small, _) = site_of(materials, "large", own), site_of(materials, "small", own.first(0.1))
    numbers = itertools.count()
    with large, small:
        accuracy, _ = (
            rig.site.train(solve=True, base=base, activate=True).test_accuracy for rig in (large, small)
        )
        probe = _accuracy_of_a_probe(base, own, materials.test)
        yield "Test accuracy, beside a probe by gradient descent", 100 * accuracy, 100 * probe, "%"
        print("The sites are ready", file=sys.stderr)

        def medians(*erasers):
            turns = [
                [seconds_of(partial(erase, next(numbers)))[0] for erase in erasers] for _ in range(TURNS)
            ]
            return np.median(turns, axis=0)

        commands = medians(*(partial(_by_command, rig) for rig in (large, small)))
        yield f"`erase` among {len(own):,} records, beside a tenth of them", *commands, "s"
        served = medians(*(partial(_through, _service_of(rig)) for rig in (large, small)))
        yield "The same through a running service", *served, "s"
        [retrain] = seconds_of(lambda: large.site.train(epochs=EPOCHS))
        yield "`erase`, beside the retrain", commands[0], retrain, "s"
        yield "The service, beside the retrain", served[0], retrain, "s"
