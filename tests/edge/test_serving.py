"""Classifying through an edge's streams, and a server that must go on answering."""

import os
import re
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import splitaudit
from splitaudit_common.errors import InputError
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.v1.node_pb2 import Packet, TensorHeader
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub
from splitaudit_common.runtimes.cores import one_core
from support import as_edge, digit_png, digits


def images(count):
    return [(f"{n}.png", digit_png(x)) for n, x in enumerate(digits("test")[0][:count])]


def test_after_ctrl_c_a_classifier_does_not_give_the_answer_that_was_on_its_way(rig):
    files, edge = images(2), rig.nodes["edge-1"].process.pid
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with splitaudit.Classifier(rig.folder / "edge-1" / "node.toml") as classify:
        first, second = (classify([file]) for file in files)
        assert first[0].confidence != second[0].confidence
        os.kill(edge, signal.SIGSTOP)
        try:
            threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM)).start()
            with pytest.raises(KeyboardInterrupt):
                classify(files[:1])
        finally:
            os.kill(edge, signal.SIGCONT)
            signal.signal(signal.SIGALRM, handler)
        assert classify(files[1:]) == second


def test_one_core_holds_for_its_own_thread_and_its_own_block():
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with one_core(), ThreadPoolExecutor(1) as pool:
            assert (torch.get_num_threads(), pool.submit(torch.get_num_threads).result()) == (1, 2)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(usual)


def test_under_a_cap_on_its_memory_the_server_refuses_giants_and_keeps_serving(rig):
    pid, answer = rig.nodes["server"].process.pid, rig.classify("edge-1")
    mapped = int(re.search(r"VmSize:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    resource.prlimit(pid, resource.RLIMIT_AS, (mapped + (256 << 20), resource.RLIM_INFINITY))
    server = as_edge(rig)
    for header, content, message in [
        (TensorHeader(dtype="float32", shape=[1 << 20, 1 << 20]), b"", "over the limit"),
        (
            TensorHeader(dtype="float32", shape=[1 << 19, 64, 2, 2], nonzero=0),
            bytes(1 << 24),
            "over the limit",
        ),
        (TensorHeader(dtype="float32", shape=[1] * 9), bytes(4), "over 8 dimensions"),
    ]:
        request = packets.split(Packet(request=Packet.Request(), tensors=[header]), [memoryview(content)])
        with (
            pytest.raises(InputError, match=message),
            server.stream(ComputeStub(server.channel).Serve, request) as replies,
        ):
            list(replies)
        assert rig.classify("edge-1") == answer
