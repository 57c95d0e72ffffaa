"""What gRPC alone costs: an empty message to another process and back, on an open stream with TLS."""

import multiprocessing
import queue
import statistics

import grpc

from speed.materials import seconds_of
from splitaudit.provision.inventory import free_addresses
from splitaudit_common.node.process import read_config
from splitaudit_common.rpc.channels import open_channel
from splitaudit_common.rpc.serving import listen

SERVICE = "splitaudit.v1.Classifier"


def _serve(config, address):
    server = listen(address, read_config(config, "edge")[1])
    echo = {"Echo": grpc.stream_stream_rpc_method_handler(lambda messages, _: messages)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, echo)])
    server.start()
    multiprocessing.parent_process().join()


def round_trip_ms(config, repeats):
    [address], keyring, outgoing = free_addresses(1), read_config(config, "edge")[1], queue.SimpleQueue()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(config, address))
    process.start()
    try:
        with open_channel(address, keyring.holder, keyring) as channel:
            grpc.channel_ready_future(channel).result(60)
            replies = channel.stream_stream(f"/{SERVICE}/Echo")(iter(outgoing.get, None))
            return 1000 * statistics.median(seconds_of(lambda: outgoing.put(b"x") or next(replies), repeats))
    finally:
        outgoing.put(None)
        process.kill()
