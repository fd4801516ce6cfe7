"""Makes dumps that no test could afford to take from a process."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tool import SAMPLE

Json = dict[str, Any]
MIB = 1 << 20
COUNTED_IN = {
    "in_use": ["in_use_bytes", "requested_bytes"],
    "pending": ["pending_bytes"],
    "graph": ["pending_bytes", "graph_bytes"],
    "quarantined": ["quarantined_bytes"],
    "free": ["cached_bytes"],
}
NAMES = [
    "</script><script>document.title='run'</script>",
    "</title></style></svg><img src=x onerror=\"document.title='run'\">",
    "<!-- \"quoted\" & 'single' &amp; {braces}",
    "שלום 池 नमस्ते 📌",
]


def sample() -> Json:
    dump: Json = json.loads(SAMPLE.read_text())
    return dump


TEMPLATE = sample()


def pool(name: str | None, blocks: Iterable[tuple[str, int]]) -> Json:
    """A pool of one region, from the state and size of each block."""
    start, listed, stats = 0x7F00_0000_0000, [], dict.fromkeys(TEMPLATE["stats"], 0)
    for state, size in blocks:
        listed.append({"address": hex(start + stats["held_bytes"]), "size": size, "state": state})
        for field in ["held_bytes", "peak_held_bytes", *COUNTED_IN[state]]:
            stats[field] += size
        if state == "in_use":
            listed[-1]["requested"] = size
            stats["in_use_blocks"] += 1
        if state == "free":
            stats["free_blocks"] += 1
            stats["largest_free_bytes"] = max(size, stats["largest_free_bytes"])
    first: Json = TEMPLATE["pools"][0]
    regions = [first["regions"][0] | {"address": hex(start), "size": stats["held_bytes"]}] if listed else []
    return first | {"name": name, "stats": stats, "regions": regions, "blocks": listed}


def process(*pools: Json) -> Json:
    stats = {field: sum(each["stats"][field] for each in pools) for field in TEMPLATE["stats"]}
    stats["limit_bytes"] = 1 << 40
    return TEMPLATE | {"stats": stats, "pools": pools, "registrations": [], "devices": []}


def churned(name: str, count: int) -> Json:
    """The worst case for the size of a map: neighbouring cells differ in every shade."""
    chance = random.Random(count)
    states = chance.choices(list(COUNTED_IN), [50, 10, 4, 2, 34], k=count)
    return pool(name, ((state, 256 << chance.randrange(10)) for state in states))


def save(dump: object, name: str = "dump.json") -> Path:
    Path(name).write_text(json.dumps(dump))
    return Path(name)
