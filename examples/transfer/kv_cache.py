#!/usr/bin/env python3
"""Moves a paged KV cache between two programs, as from a prefill server to a decode server.

    python kv_cache.py prefill card.json &
    python kv_cache.py decode card.json

The prefill side has computed a prompt's keys and values into scattered pages of its cache. It writes a card with its
address, its descriptor and that page table; any channel would do as well as a file. The decode side gets each layer
into free pages of its own, and can use a layer while the later ones are still on their way.
"""
import argparse
import asyncio
import json
import os
import pathlib
import random
import sys
from typing import Any, cast

import lmngr

LAYERS, PAGES, PROMPT_PAGES = 8, 256, 96
PAGE_BYTES = 2 * 16 * 4 * 64 * 2  # keys and values of 16 tokens, for 4 heads of 64 half-precision numbers


def offsets(layer: int, table: list[int]) -> list[int]:
    return [(layer * PAGES + page) * PAGE_BYTES for page in table]


def page_contents(layer: int, position: int) -> bytes:
    """Stands for the model."""
    return random.Random(layer * PAGES + position).randbytes(PAGE_BYTES)


async def prefill(card: pathlib.Path) -> None:
    with lmngr.Agent() as agent, agent.alloc(LAYERS * PAGES * PAGE_BYTES) as cache:  # Peers can only read it.
        table = random.sample(range(PAGES), PROMPT_PAGES)
        memory = memoryview(cast(Any, cache))
        for layer in range(LAYERS):
            for position, offset in enumerate(offsets(layer, table)):
                memory[offset:offset + PAGE_BYTES] = page_contents(layer, position)

        draft = card.with_name(card.name + ".new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:  # It holds secrets.
            json.dump({"address": agent.address.hex(), "descriptor": cache.descriptor.hex(), "table": table}, file)
        draft.rename(card)

        for notification in await agent.notifications_async():
            print(f"{notification.peer.name} says: {notification.payload.decode()}")
        card.unlink()


async def decode(card: pathlib.Path) -> None:
    while not card.exists():
        await asyncio.sleep(0.05)
    offer = json.loads(card.read_text())
    with lmngr.Agent() as agent, agent.alloc(LAYERS * PAGES * PAGE_BYTES) as cache:
        peer = agent.connect(bytes.fromhex(offer["address"]), timeout=30)
        remote = peer.open(bytes.fromhex(offer["descriptor"]))
        table = random.sample(range(PAGES), len(offer["table"]))
        layers = [peer.get(cache, offsets(layer, table), remote, offsets(layer, offer["table"]), PAGE_BYTES)
                  for layer in range(LAYERS)]

        memory = memoryview(cast(Any, cache))
        for layer, transfer in enumerate(layers):
            await transfer
            for position, offset in enumerate(offsets(layer, table)):
                if memory[offset:offset + PAGE_BYTES].tobytes() != page_contents(layer, position):
                    sys.exit(f"page {position} of layer {layer} is wrong")
        print(f"{LAYERS * len(table)} pages of {PAGE_BYTES} bytes came by {remote.way}")
        await peer.notify(b"the pages can be freed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["prefill", "decode"])
    parser.add_argument("card", type=pathlib.Path)
    arguments = parser.parse_args()
    asyncio.run((prefill if arguments.role == "prefill" else decode)(arguments.card))
