"""Classifying over HTTP, and with images and arrays from Python."""

import io
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

import splitaudit
from conftest import moved
from rig import Program, Rig, png
from splitaudit.provision.inventory import free_addresses
from splitaudit_edge.http_api import HttpOptions

httpx, jsonschema = pytest.importorskip("httpx"), pytest.importorskip("jsonschema")
PIXELS = np.random.RandomState(0).randint(0, 256, (8, 8), np.uint8)


@contextmanager
def serving(rig, *options):
    [address] = free_addresses(1)
    rig.kill("edge-1")
    arguments = ["edge", "--config", rig.folder / "edge-1" / "node.toml", "--http", address.partition(":")[2]]
    rig.nodes["edge-1"] = Program.start([*arguments, *options], rig.folder / "edge-1" / "node")
    rig.wait_until_working()
    with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def pair(untrained_folder, tmp_path_factory):
    with Rig(moved(untrained_folder, tmp_path_factory.mktemp("http") / "site")) as rig:
        yield rig


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def test_a_file_an_image_and_an_array_get_the_same_scores(pair):
    image, ready = Image.fromarray(PIXELS), PIXELS[None] / 255
    with splitaudit.Classifier(pair.folder / "edge-1" / "node.toml") as classify:
        first, *others = classify(
            [("a.png", png(PIXELS)), image, image.convert("RGB").convert("CMYK"), PIXELS]
        )
        assert list(first.scores) == [*"0123456789"] and sum(first.scores.values()) == pytest.approx(1)
        assert first.scores[first.label] == first.confidence == max(first.scores.values())
        assert all(other.scores == pytest.approx(first.scores) for other in (*others, *classify([ready])))
        for samples, said in [
            (PIXELS, "a list of samples"),
            (["a.png"], "is a str"),
            ([ready, PIXELS], "mixes pictures"),
            ([np.zeros(7)], "has the shape"),
            ([ready * np.nan], "NaN"),
            ([PIXELS[None].astype(np.int64)], "uint8 for a picture"),
        ]:
            with pytest.raises(splitaudit.InputError, match=said):
                classify(samples)


def test_every_answer_is_as_the_description_says(pair):
    with serving(pair) as client:
        description = client.get("/openapi.json").json()

        def answer(status, **request):
            response = client.post("/v1/classify", **request)
            assert response.status_code == status, response.text
            described = description["paths"]["/v1/classify"]["post"]["responses"][str(status)]
            schema = described["content"]["application/json"]["schema"]
            jsonschema.validate(response.json(), schema | {"components": description["components"]})
            return response.json()

        version, label, confidence = pair.classify("edge-1")
        found = answer(200, content=png(PIXELS))
        assert (found["version"], found["class"], round(found["confidence"], 5)) == (
            version,
            label,
            confidence,
        )
        assert answer(200, content=npy(PIXELS)) == found and client.get("/healthz").json() == {
            "version": version
        }
        for content in (b"", b"no image", png(PIXELS)[:40], npy(PIXELS)[:-9], npy(np.array(["a"]))):
            answer(400, content=content)
        answer(403, content=png(PIXELS), headers={"Host": "shop.example"})
        answer(415, files={"file": png(PIXELS)})
        assert (client.get("/v1/classify").status_code, client.get("/").status_code) == (405, 404)
        for header, status in (
            (f"Content-Length: {1 << 40}", b"413"),
            ("Transfer-Encoding: chunked", b"411"),
        ):
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
                connection.sendall(f"POST /v1/classify HTTP/1.1\r\n{header}\r\n\r\n".encode())
                assert connection.recv(12).endswith(status)
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda _: answer(200, content=png(PIXELS)), range(24))) == [found] * 24
        pair.kill("server")
        assert "server" in answer(503, content=png(PIXELS))["error"]
        assert client.get("/healthz").status_code == 503
        pair.start("server")


def test_with_a_token_it_answers_nobody_else(pair, tmp_path):
    with serving(pair, "--http-token-file", tmp_path / "token") as client:
        tokens = {"": 401, "Bearer wrong": 401, f"Bearer {(tmp_path / 'token').read_text().strip()}": 200}
        for token, status in tokens.items():
            assert (
                client.post("/v1/classify", content=png(PIXELS), headers={"Authorization": token}).status_code
                == status
            )


@pytest.mark.parametrize(
    ("address", "said"),
    [("0.0.0.0:8080", "--http-token-file"), ("http://localhost:80", "PORT"), ("99999", "PORT")],
)
def test_an_address_beyond_loopback_needs_a_token(address, said):
    with pytest.raises(splitaudit.InputError, match=said):
        HttpOptions.of(address, None)
