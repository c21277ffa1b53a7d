"""Kills the engine again and again under 16 clients. Needs Sightserve's `dev` extra.

    python benchmarks/kills.py [--count 20] [--seed 1] [SERVE ARGUMENTS]

Each reply must be whole or a proper error. Prints JSON, and fails if one is neither, or a client hangs.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from statistics import median

import httpx
import psutil
import traffic
from local import Server, wait_until

CLIENTS, HANG_SECONDS = 16, 60


def verdict(order, reply):
    if traffic.is_whole_and_own(order, reply):
        return "whole"
    if (reply.error or {}).get("code") != "engine_unavailable":
        return "amiss"
    if reply.status == 503 and reply.retry_after:
        return "503"
    return (
        "error_in_stream" if reply.status == 200 and reply.num_finished < order.body.get("n", 1) else "amiss"
    )


async def kill_under_load(server, count, seed):
    rng, outcomes, answered, downtimes, killed = random.Random(seed), Counter(), [], [], []

    async def client(http):
        while len(downtimes) < count:
            order = traffic.valid(rng)
            reply = await asyncio.wait_for(traffic.send(http, order), HANG_SECONDS)
            outcomes[outcome := verdict(order, reply)] += 1
            if outcome == "whole":
                answered.append((order, reply))
            elif reply.retry_after:
                await asyncio.sleep(1)

    async def until_health_is(http, status):
        async with asyncio.timeout(HANG_SECONDS):
            while (await http.get("/health")).status_code != status:
                await asyncio.sleep(0.05)

    async def killer(http):
        for _ in range(count):
            await asyncio.sleep(rng.uniform(1, 4))
            engine, started = server.engine, time.monotonic()
            killed.extend([engine, *engine.children()])
            engine.kill()
            await until_health_is(http, 503)
            await until_health_is(http, 200)
            downtimes.append(time.monotonic() - started)

    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=limits) as http:
        await asyncio.gather(killer(http), *(client(http) for _ in range(CLIENTS)))
        wait_until(lambda: traffic.open_counts(server) == 0, 10)
        changed = await traffic.count_changed(http, answered)  # one that was cut short would differ
    left = [
        process for process in killed if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ]
    figures = {"kills": count, **outcomes, "changed": changed, "processes_left": len(left)}
    print(json.dumps(figures | {"median_seconds_down": round(median(downtimes), 1)}))
    return not (outcomes["amiss"] or changed or left)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options, arguments = parser.parse_known_args()
    with Server("--no-urls", *arguments) as server:
        sys.exit(not asyncio.run(kill_under_load(server, options.count, options.seed)))


if __name__ == "__main__":
    main()
