"""The service, on a site whose clock, data or callers are not as they should be."""

import json
import time

import pytest

from attended import Service, until
from photos import FAST, Cameras, path_of
from splitaudit.requests.queue import NewRequest, OversizedError, refuse_if_oversized
from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError
from support import slow


@pytest.mark.parametrize(
    "body",
    [
        b'{"name": "a", "records": [' + b"{}," * 10**6 + b"{}]}",
        b'{"name": "a", "records": [' + b"[]," * 200 + b"[]]}",
        b'{"name": "a", "records": [' + b"0," * 10**6 + b"0]}",
        b'{"name": "a", "records": [' + b'"",' * 10**6 + b'""]}',
        json.dumps({str(number): 0 for number in range(10**5)}).encode(),
        b"[" * 10**6,
    ],
    ids=["objects", "arrays", "numbers", "strings", "keys", "depth"],
)
def test_a_body_with_too_many_parts_is_refused_before_it_is_parsed(body):
    with pytest.raises(OversizedError):
        refuse_if_oversized(body)


def test_brackets_in_ids_are_text_and_only_the_first_bad_id_is_reported():
    refuse_if_oversized(
        json.dumps({"name": "a", "records": [f'gate:{n}[{{"\\.png' for n in range(10**4)]}).encode()
    )
    with pytest.raises(InputError) as refusal:
        parse(NewRequest, json.dumps({"name": "a", "records": [None] * 1000}).encode(), "it")
    assert refusal.value.__cause__.error_count() == 2  # It is neither a string nor a number.


@slow
def test_a_request_is_taken_and_finished_whatever_the_clock_and_the_data_have_done(tmp_path):
    with Cameras(tmp_path, {"gate": range(30), "yard": range(100, 130)}) as rig:
        rig.site.train(activate=True, **FAST)
        ahead = {"format": 1, "last": time.time() + 2 * 86400}
        rig.site.fleet.database.service.put_json("schedule", json.dumps(ahead))
        (tmp_path / "yard" / path_of(0, "Ada Lovelace")).write_bytes(b"half a photo")
        (tmp_path / "yard").rename(tmp_path / "unmounted")
        with Service(rig) as service:
            assert (
                service.officer.post("/v1/erasures", content=b"[" + b"{}," * 10**6 + b"{}]").status_code
                == 413
            )
            assert service.open("one", f"gate:{path_of(3)}", due_days=0).status_code == 202
            assert "yard" in service.get("/v1/status")["away"]
            (tmp_path / "unmounted").rename(tmp_path / "yard")
            until(lambda: any("set aside 1" in each for each in service.get("/v1/status")["warnings"]))
            assert "Lovelace" not in json.dumps(service.get("/v1/status")) + service.program.errors

            service.run()
            service.receipt("one")
            request = until(lambda: (found := service.get("/v1/erasures/one"))["remains"] and found)
            assert (request["complete"], request["overdue"]) == (False, True)
            page = service.officer.get("/requests/one").text
            assert "is complete" not in page and "Delete the original files" in page
            assert "/requests/one" in service.officer.get("/").text

            until(lambda: not service.get("/v1/status")["erasing"]["running"])
            assert service.auditor.post("/v1/erasures/one/finish").status_code == 403
            request = service.officer.post("/v1/erasures/one/finish?delete_originals=true").json()
            assert (request["complete"], request["overdue"]) == (True, False)
            assert rig.checked(service.receipt("one")).complete
            assert not (tmp_path / "gate" / path_of(3)).exists()
