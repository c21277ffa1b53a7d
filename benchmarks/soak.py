"""Mixed requests from 32 clients at a server with small caches. Needs Sightserve's `dev` extra.

    python benchmarks/soak.py [--count 2000] [--seed 1] [SERVE ARGUMENTS]

A tenth are invalid, and a tenth are given up at a random stage. Prints JSON, and fails if anything is amiss.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress

import httpx
import traffic
from local import Server, resident_mb, wait_until

CLIENTS = 32
SMALL_CACHES = ["--kv-cache-mb", 32, "--encoder-cache-mb", 2, "--max-sequences", 16]
MOST_GROWTH = 1.05  # of memory, from the second quarter of the run to the last


async def give_up(http, order, rng):
    async def half_a_body():
        yield json.dumps(order.body).encode()[:50]
        raise TimeoutError

    with suppress(TimeoutError):
        match rng.choice(["sending", "preparing", "waiting", "reading"]):
            case "sending":
                await http.post(
                    order.path, content=half_a_body(), headers={"content-type": "application/json"}
                )
            case "reading":
                endless = {"prompt": f"{rng.random()}", "stream": True, "ignore_eos": True, "max_tokens": 999}
                async with http.stream("POST", traffic.COMPLETIONS, json=endless) as response:
                    await anext(response.aiter_lines())
            case stage:
                await asyncio.wait_for(
                    traffic.send(http, order), rng.uniform(0, 3 if stage == "waiting" else 0.1)
                )


async def soak(server, count, seed):
    outcomes, memory, answered, numbers = Counter(), [], [], iter(range(count))

    async def client(http):
        for number in numbers:
            rng = random.Random(f"{seed} {number}")
            if number % 10 == 0:
                memory.append(resident_mb(server))
                reply = await traffic.send(http, traffic.invalid(rng))
                outcomes["refused" if reply.status in (400, 404) and reply.error else "amiss"] += 1
            elif number % 10 == 5:
                await give_up(http, traffic.valid(rng), rng)
                outcomes["given_up"] += 1
            else:
                answered.append((order := traffic.valid(rng), reply := await traffic.send(http, order)))
                outcomes["answered" if traffic.is_whole_and_own(order, reply) else "amiss"] += 1

    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=server.url, timeout=300, limits=limits) as http:
        started = time.monotonic()
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))
        seconds = round(time.monotonic() - started)
        wait_until(lambda: traffic.open_counts(server) == 0, 10)
        # A plain answer holds no mark, so only asking again can show whose it is.
        again = [pair for index, pair in enumerate(answered) if not pair[0].mark or index % 10 == 0]
        changed = await traffic.count_changed(http, again)
    quarters = [max(memory[len(memory) * n // 4 : len(memory) * (n + 1) // 4]) for n in range(4)]
    figures = {"seconds": seconds, **outcomes, "asked_again": len(again), "changed": changed}
    figures |= {"5xx": server.log.count("status=5"), "peak_mb_by_quarter": quarters}
    print(json.dumps(figures | {"preemptions": server.metrics()["num_preemptions_total"]}))
    return not (outcomes["amiss"] or changed or figures["5xx"]) and quarters[3] <= MOST_GROWTH * quarters[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    options, arguments = parser.parse_known_args()
    with Server("--no-urls", *SMALL_CACHES, *arguments) as server:
        sys.exit(not asyncio.run(soak(server, options.count, options.seed)))


if __name__ == "__main__":
    main()
