"""Times what the records cost: torchrun --nproc-per-node 2 benchmarks/records_cost.py

Channels with and without a history take turns. There are several of each, since a channel's place
in memory moves its time by more than the records do.
"""

import dataclasses
import statistics
import time

import torch
import torch.distributed as dist

from shm_tensor._connect.options import Options
from shm_tensor.channel import Channel, resolve_store

CHANNELS, TURNS, ROUND_TRIPS = 16, 40, 1000


def open_channel(number: int, *, keeps_history: bool) -> Channel:
    store, rank = resolve_store(None, None, 0)
    options = Options.checked(rank, 1 - rank, name=f"{number} {keeps_history}", pool_bytes=1 << 20)
    channel = Channel(
        store, options if keeps_history else dataclasses.replace(options, history_length=0)
    )
    channel.wait_connected()
    return channel


def one_way_microseconds(channel: Channel, size: int, *, has_out: bool) -> float:
    tensor = torch.ones(size, dtype=torch.uint8)
    out = tensor.clone() if has_out else None
    leads = dist.get_rank() == 0
    began = time.perf_counter()
    for _ in range(ROUND_TRIPS):
        if leads:
            channel.send(tensor)
        channel.recv(out=out)
        if not leads:
            channel.send(tensor)
    return (time.perf_counter() - began) * 1e6 / ROUND_TRIPS / 2


def main() -> None:
    dist.init_process_group("gloo")
    pairs = [
        [open_channel(number, keeps_history=keeps) for keeps in (False, True)]
        for number in range(CHANNELS)
    ]
    for name, has_out in (("recv(out=)", True), ("recv()", False)):
        times = [
            [one_way_microseconds(channel, 4096, has_out=has_out) for channel in pair]
            for _ in range(TURNS)
            for pair in pairs
        ]
        plain = statistics.median(without for without, _ in times)
        ratio = statistics.median(recorded / without for without, recorded in times)
        if dist.get_rank() == 0:
            print(f"{name} of 4 KiB: {plain:.2f} us with no history, and {ratio - 1:+.1%} with one")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
