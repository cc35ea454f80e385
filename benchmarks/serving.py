"""`polyenc serve` under many clients on loopback: failures, memory, and what batching gains.

Two servers take turns: one with the defaults, and one that answers a request at a time. In the last round, the index is
replaced under the load.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from polyenc import Ranker
from polyenc_core.console import say, show_table
from polyenc_core.processes import polyenc_command


@dataclass
class Load:
    latencies: list = field(default_factory=list)
    failures: int = 0
    cpu_seconds: float = 0
    rates: list = field(default_factory=list)
    megabytes: list = field(default_factory=list)


@contextmanager
def server(model, index, *flags):
    command = polyenc_command(["serve", model, "--index", str(index), "--port", "0", *flags])
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def request_for(context):
    body = json.dumps({"context": context}).encode()
    return b"POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def client(port, requests, deadline, load):
    """Bare sockets, since an HTTP library would take much of the CPU that the server needs."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while (start := time.perf_counter()) < deadline:
        try:
            writer.write(next(requests))
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        except (OSError, EOFError):
            load.failures += 1
            break
        if head.startswith(b"HTTP/1.1 200") and json.loads(body)["results"]:
            load.latencies.append(time.perf_counter() - start)
        else:
            load.failures += 1
    writer.close()


async def one_round(process, port, clients, requests, seconds, load, meanwhile=None):
    usage = psutil.Process(process.pid)
    start, before, cpu_before = time.perf_counter(), len(load.latencies), sum(usage.cpu_times()[:2])
    work = [client(port, requests, start + seconds, load) for _ in range(clients)]
    await asyncio.wait_for(asyncio.gather(*work, *([asyncio.to_thread(meanwhile)] if meanwhile else [])), seconds + 300)
    load.rates.append((len(load.latencies) - before) / (time.perf_counter() - start))
    load.cpu_seconds += sum(usage.cpu_times()[:2]) - cpu_before
    load.megabytes.append(usage.memory_info().rss / 1e6)


def row(name, load):
    percentiles = statistics.quantiles(load.latencies, n=100)
    rates = f"{statistics.mean(load.rates):.0f} ({min(load.rates):.0f} to {max(load.rates):.0f})"
    times = (f"{1000 * percentiles[point]:.0f}" for point in (49, 98))
    cpu, memory = 1000 * load.cpu_seconds / len(load.latencies), " ".join(f"{own:.0f}" for own in load.megabytes)
    return [name, rates, *times, f"{cpu:.1f}", len(load.latencies), load.failures, memory]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="A task file, for contexts and candidates.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=4, help="Of each turn.")
    args = parser.parse_args()
    examples = list(read_examples(args.data, TaskOptions()))
    ranker, candidates = Ranker.load(args.model), [text for example in examples for text in example.responses]
    index, edited = ranker.index(candidates), ranker.index([*candidates, "One more answer."])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "index"
        index.save(folder)
        batching, single = (
            stack.enter_context(server(args.model, folder, *flags)) for flags in ((), ("--set", "max_batch=1"))
        )
        ports = {own: urlsplit(own.stdout.readline().strip()).port for own in (batching, single)}
        contenders = {
            f"{args.clients} clients, batched": (batching, args.clients),
            f"{args.clients} clients, one at a time": (single, args.clients),
            "1 client": (single, 1),
        }
        loads = {name: Load() for name in contenders}
        # A stride, since a file may be sorted by topic. Each contender gets the same requests in the same order.
        requests = [request_for(examples[7919 * number % len(examples)].context) for number in range(len(examples))]
        streams = {name: itertools.cycle(requests) for name in contenders}
        for number, (name, (process, clients)) in itertools.product(range(1, args.rounds + 1), contenders.items()):
            replace = (lambda: edited.save(folder)) if number == args.rounds and process is batching else None
            asyncio.run(one_round(process, ports[process], clients, streams[name], args.seconds, loads[name], replace))
    header = ["", "requests/s", "median ms", "99% ms", "CPU ms", "answered", "failed", "MB after each round"]
    show_table([row(name, load) for name, load in loads.items()], header)
    batched, *others = (statistics.mean(load.rates) for load in loads.values())
    say(f"{ranker}, {len(index):,} candidates. Batching gives {batched / max(others):.2f} times the better other rate.")


if __name__ == "__main__":
    main()
