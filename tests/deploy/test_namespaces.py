"""Edges in network namespaces whose firewall refuses every inbound connection."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

import splitaudit
from support import slow


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def namespaces():
    """The server's and the coordinator's, and then one for each edge."""
    hub, *shops = names = [f"splitaudit-{secrets.token_hex(4)}" for _ in range(3)]
    probe = ["unshare", "--net", "iptables", "-A", "INPUT", "-m", "conntrack", "--ctstate", "NEW"]
    if os.geteuid() or not all(map(shutil.which, ("ip", "iptables"))) or subprocess.run(probe).returncode:
        pytest.skip("needs root, network namespaces, ip and iptables")
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {hub} address add 192.0.2.1/32 dev lo")
        for number, shop in enumerate(shops):
            ip(f"-n {hub} link add shop{number} type veth peer name hub netns {shop}")
            for name, link, host in ((hub, f"shop{number}", 1), (shop, "hub", 2)):
                ip(f"-n {name} address add 10.9.{number}.{host}/24 dev {link}")
                ip(f"-n {name} link set {link} up")
            ip(f"-n {shop} route add default via 10.9.{number}.1")
            ip(f"netns exec {shop} iptables -A INPUT -m conntrack --ctstate NEW -j DROP")
        yield names


@slow
def test_training_an_audit_a_rollout_and_an_erasure_need_no_inbound_connection(namespaces, tmp_path):
    edges = "".join(f'[[edges]]\nname = "{name}"\n' for name in ("gate", "yard"))
    (hosts := tmp_path / "hosts.toml").write_text(f'[server]\naddress = "192.0.2.1:7000"\n{edges}')
    site = splitaudit.init(tmp_path / "site", splitaudit.Setup(), hosts).site.parent
    (site / "ids.txt").write_text("gate:0\n")

    def start(namespace, command):
        program = [sys.executable, "-m", "splitaudit", *command.split()]
        return subprocess.Popen(["ip", "netns", "exec", namespace, *program], cwd=site)

    with ExitStack() as stack:
        for namespace, node in zip(namespaces, ("server", "gate", "yard"), strict=True):
            role = "server" if node == "server" else "edge"
            stack.callback(stack.enter_context(start(namespace, f"{role} --config {node}/node.toml")).kill)
        for command in (
            "status --wait 120",
            "train --epochs 1 --tag v1",
            "rollout v1",
            "audit --forget 1",
            "erase one --forget-records ids.txt --out receipts",
        ):
            assert start(namespaces[0], f"{command} --site .").wait(300) == 0, command
    assert splitaudit.check(site / "receipts" / "one" / "receipt.json", site / "ca.pem").erasure.exact
