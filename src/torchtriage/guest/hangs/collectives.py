"""Reads PyTorch's flight recorder, which lists each rank's last collectives."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

# For gloo, and for NCCL. Old releases have neither.
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_MAX_COLLECTIVES = 32


def switch_on() -> None:
    """The releases whose recorder serves NCCL alone keep it off unless they are asked."""
    if not hasattr(_native(), _DUMPS[0]):
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")


def started() -> int:
    """Grows whenever this rank starts a collective. Zero if that is not recorded."""
    groups = (group for dump in _dumps(False) for group in dump.get("pg_status", {}).values())
    return sum(max(0, int(group["last_enqueued_collective"])) for group in groups)


def latest() -> list[dict[str, Any]]:
    return [
        _collective(entry, dump.get("pg_config", {}))
        for dump in _dumps(True)
        for entry in dump.get("entries", [])[-_MAX_COLLECTIVES:]
    ]


def _collective(entry: dict[str, Any], groups: dict[str, Any]) -> dict[str, Any]:
    group = entry["process_group"][0]
    inputs = zip(entry.get("input_dtypes", ()), entry["input_sizes"])  # noqa: B905 (Python 3.8)
    return {
        "group": f"{group} {groups.get(group, {}).get('ranks', '')}".strip(),
        "number": 0 if entry.get("is_p2p") else entry["collective_seq_id"],
        "name": entry["profiling_name"].partition(":")[2],
        "sizes": ", ".join(f"{math.prod(shape):,} {dtype}" for dtype, shape in inputs)[:200],
        "finished": entry["retired"] or entry["state"] == "completed",
    }


def _native() -> Any:
    return getattr(sys.modules["torch"]._C, "_distributed_c10d", None)


def _dumps(with_entries: bool) -> Iterator[dict[str, Any]]:
    for name in _DUMPS:
        if dump := getattr(_native(), name, None):
            yield json.loads(dump(with_entries, False))
