"""Reads what W&B writes in offline mode, which is what ``wandb sync`` would send."""

import json
import struct
from pathlib import Path

_BLOCK = 32768
_HEADER = 7
_WHOLE, _LAST = 1, 4


def records(path):
    """The file is a log of LevelDB: blocks, in which a record lies whole or in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = Path(path).read_bytes()
    place = _HEADER
    pieces = b""
    while place + _HEADER <= len(data):
        if -place % _BLOCK < _HEADER:  # The rest of this block is padding.
            place += -place % _BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + _HEADER : place + _HEADER + length]
        place += _HEADER + length
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class OfflineRun:
    def __init__(self, path):
        by_kind = {}
        for record in records(path):
            kind = record.WhichOneof("record_type")
            by_kind.setdefault(kind, []).append(getattr(record, kind))
        self.run = by_kind["run"][0]
        self.config = values(self.run.config.update)
        self.rows = [values(row.item) for row in by_kind.get("history", [])]
        self.x_axes = {metric.glob_name: metric.step_metric for metric in by_kind["metric"] if metric.glob_name}
        self.exit_code = by_kind["exit"][0].exit_code

    def curve(self, key):
        return {row["global_step"]: row[key] for row in self.rows if key in row}


def offline_runs():
    """Those of the working folder, oldest first."""
    paths = sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [OfflineRun(path) for path in paths]
