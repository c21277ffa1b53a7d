"""What the hop through Ray costs, and what replicas give. Needs Sightserve's `dev` and `ray` extras.

    python benchmarks/replicas.py [--part hop|model] [--setups 0 1 2] [SERVE ARGUMENTS]

Prints a line of JSON for each part and number of replicas, where 0 is the server without Ray. `hop` runs a
model so small that little else is left. `model` runs the default model, or what the arguments name; start
that once beforehand, so that it is prepared.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import numpy as np
from client import Client
from local import TINY, Server, file_bytes, processes_of
from PIL import Image

STREAMS = 16


def noise(side, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    return file_bytes(Image.fromarray(pixels))


@contextmanager
def spending(server):
    """Afterwards holds the seconds that passed, and the processor's seconds in the front and the replicas."""

    def cpu(processes):
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    everyone = processes_of(server.process)
    groups = {"front": everyone[:1], "all": everyone}
    groups["relays"] = [process for process in everyone if "ServeReplica" in " ".join(process.cmdline())]
    spent, started = {name: cpu(group) for name, group in groups.items()}, time.perf_counter()
    yield spent
    spent |= {name: cpu(group) - spent[name] for name, group in groups.items()}
    spent["seconds"] = time.perf_counter() - started


def together(count, ask, clients=STREAMS):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, range(count)))


def median_ms(count, ask):
    """Of requests for one token, one at a time, after some that warm every replica."""
    return 1000 * median([ask(number).seconds for number in range(count + 4)][4:])


def hop(server, client):
    def small(number):
        return client.ask(f"Hi {number}", max_tokens=1)

    large = noise(1150, 0)  # 4 MB, which the engine decodes only once
    figures = {
        "text_first_token_ms": median_ms(200, small),
        "4_mb_first_token_ms": median_ms(40, lambda _: client.ask(large, max_tokens=1)),
    }
    with spending(server) as spent:
        count = len(together(1500, small))
    return figures | {
        "requests_per_second": count / spent["seconds"],
        "front_cpu_ms_per_request": 1000 * spent["front"] / count,
        "relay_cpu_ms_per_request": 1000 * spent["relays"] / count,
    }


def model(server, client):
    def story(number):
        return client.ask(f"Tell story number {number}.", max_tokens=200)

    figures = {
        "text_first_token_ms": median_ms(20, lambda number: client.ask(f"{number}: Hi", max_tokens=1)),
        "picture_first_token_ms": median_ms(4, lambda number: client.ask(noise(512, number), max_tokens=1)),
        "one_stream_tokens_per_second": median(each.tokens / each.seconds for each in map(story, range(3))),
    }
    with spending(server) as spent:
        replies = together(STREAMS, story)
    chunks = sum(len(reply.arrivals) for reply in replies)
    figures |= {
        "streams_tokens_per_second": sum(reply.tokens for reply in replies) / spent["seconds"],
        "streams_chunks_per_second": chunks / spent["seconds"],
        "front_cpu_ms_per_chunk": 1000 * spent["front"] / chunks,
        "relay_cpu_ms_per_chunk": 1000 * spent["relays"] / chunks,
    }
    with spending(server) as spent:
        count = len(together(STREAMS, lambda number: client.ask(noise(512, 100 + number), max_tokens=32)))
    return figures | {"pictures_per_minute": 60 * count / spent["seconds"]}


def measure(part, replicas, arguments):
    started = time.perf_counter()
    with Server(*arguments, *(["--replicas", replicas] if replicas else [])) as server:
        figures = {"start_seconds": time.perf_counter() - started}
        figures |= part(server, Client(f"{server.url}/v1", detail="original"))
        with spending(server) as spent:
            time.sleep(3)
        figures["idle_cores"] = spent["all"] / spent["seconds"]
        figures["memory_mb"] = (
            sum(process.memory_full_info().pss for process in processes_of(server.process)) >> 20
        )
    rounded = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps({"part": part.__name__, "replicas": replicas} | rounded), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--part", choices=["hop", "model"])
    parser.add_argument("--setups", type=int, nargs="+", default=[0, 1, 2])
    options, arguments = parser.parse_known_args()
    for part, own_arguments in ((hop, [TINY]), (model, arguments)):
        for replicas in options.setups if options.part in (None, part.__name__) else []:
            measure(part, replicas, own_arguments)


if __name__ == "__main__":
    main()
