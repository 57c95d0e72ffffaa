"""The service behind a real nginx, under a real Prometheus, and against schemathesis."""

import shutil
import ssl
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from attended import Service, until
from photos import FAST, Cameras, path_of
from splitaudit.provision.inventory import free_addresses
from support import slow

NGINX = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen {address} ssl;
        ssl_certificate cert.pem; ssl_certificate_key key.pem;
        client_max_body_size 16m;
        location / {{ proxy_pass {service}; proxy_set_header X-Forwarded-Proto $scheme; }}
    }}
}}
"""
PROMETHEUS = """
scrape_configs:
  - job_name: splitaudit
    scrape_interval: 1s
    authorization: {{credentials_file: {token_file}}}
    static_configs: [{{targets: ["{address}"]}}]
"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"no {program}")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Cameras(tmp_path_factory.mktemp("stock"), {"gate": range(30)}) as rig:
        rig.site.train(activate=True, **FAST)
        with Service(rig, "--behind-proxy", "--erase-every", "0", "--attest-every", "2") as started:
            yield started


@contextmanager
def running(*command):
    with subprocess.Popen([*map(str, command)]) as process:
        try:
            yield
        finally:
            process.terminate()


def once_up(call):
    def attempt():
        with suppress(httpx.HTTPError):
            return call()

    return until(attempt, 60)


@slow
@needs("nginx")
def test_nginx_in_front_gives_tls_and_a_secure_cookie(service, tmp_path):
    [address], certificate = free_addresses(1), tmp_path / "cert.pem"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=site -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", tmp_path / "key.pem", "-out", certificate], check=True)
    (tmp_path / "nginx.conf").write_text(NGINX.format(address=address, service=service.url))
    trusting = ssl.create_default_context(cafile=certificate)
    with (
        running("nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"),
        httpx.Client(base_url=f"https://{address}", verify=trusting, trust_env=False) as browser,
    ):
        signed_in = once_up(lambda: browser.post("/sign-in", data={"token": service.token}))
        assert {"secure", "httponly"} <= set(signed_in.headers["set-cookie"].lower().split("; "))
        assert signed_in.headers["location"] == "/" and "Fleet" in browser.get("/").raise_for_status().text


@slow
@needs("prometheus")
def test_prometheus_scrapes_the_metrics_with_an_auditors_token(service, tmp_path):
    service.open("late", path_of(3), due_days=0).raise_for_status()
    [address], token_file = free_addresses(1), service.rig.folder / "_service" / "read-token"
    (config := tmp_path / "prometheus.yml").write_text(
        PROMETHEUS.format(token_file=token_file, address=service.address)
    )
    options = (
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    )

    def matching(query):
        reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
        return reply.raise_for_status().json()["data"]["result"]

    with running("prometheus", *options):
        assert once_up(lambda: matching("splitaudit_erasures_overdue == 1"))
        assert {found["metric"]["node"] for found in matching("splitaudit_node_up == 1")} == {
            "server",
            "gate",
        }


@slow
@needs("schemathesis")
def test_schemathesis_finds_no_server_error(service, tmp_path):
    # Without a request that exists, most of its calls would get no further than a 404.
    service.open("fuzzed", path_of(4)).raise_for_status()
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "fuzzed"\n')
    options = (
        "--checks",
        "not_a_server_error,response_schema_conformance",
        "--seed",
        "0",
        "--max-examples",
        "40",
    )
    command = ["schemathesis", "run", f"{service.url}/openapi.json", *options]
    done = subprocess.run(
        [*command, "--header", f"Authorization: Bearer {service.token}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
