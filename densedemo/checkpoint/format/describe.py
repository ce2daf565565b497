"""What `densedemo inspect` says of a checkpoint."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.manifest import VERSION
from densedemo.checkpoint.format.parts import Checkpoint


def facts_of(path: Path, verify: bool) -> dict[str, Any]:
    """Of a checkpoint, or of the newest in a folder."""
    found = folder.candidates(path)
    if not found:
        raise folder.none_found(path)
    checkpoint = Checkpoint.open(found[0])
    if verify:
        checkpoint.verify()
    manifest, best = checkpoint.manifest, path / folder.BEST
    weights = [array for array in manifest.arrays if array.name.startswith("weights/")]
    return {
        "checkpoint": str(checkpoint.path),
        "format": f"densedemo checkpoint version {VERSION}",
        "bytes": sum(manifest.file_sizes().values()),
        "step": manifest.step,
        "workers": len(manifest.parts),
        "optimizer": manifest.optimizer,
        "tables": [
            asdict(table) | {"stored_rows": manifest.row_count(number)}
            for number, table in enumerate(manifest.tables)
        ],
        "dense_weights": {a.name.removeprefix("weights/"): a.shape for a in weights},
        **{
            name: manifest.notes.get(name)
            for name in ("created", "metrics", "data", "run", "extra")
        },
        "older": [other.name for other in found[1:]],
        "best": best.resolve().name if best.is_symlink() else None,
        "verified": verify,
    }


def as_text(facts: dict[str, Any]) -> str:
    run, data, shapes = facts["run"], facts["data"], facts["dense_weights"].values()
    position = data and f" (epoch {data['position'][0]:,}, step {data['position'][1]:,} of it)"
    lines = [
        ("format", f"{facts['format']}, {facts['bytes']:,} bytes"),
        ("step", f"{facts['step']:,}{position or ''}"),
        ("written", f"{facts['created']}; workers: {facts['workers']}"),
        ("model", run and f"{run['flags']['model']}, trained by {run['runner']}"),
        ("data", data and data["name"]),
        ("optimizer", facts["optimizer"] or "none saved"),
        ("dense", f"{sum(map(math.prod, shapes)):,} weights in {len(shapes)} arrays"),
        *(("table", _table(table)) for table in facts["tables"]),
        ("metrics", ", ".join(f"{n}={v:.4f}" for n, v in (facts["metrics"] or {}).items())),
        ("older", ", ".join(facts["older"])),
        ("best", facts["best"]),
        ("checksums", facts["verified"] and "all are sound"),
    ]
    return "\n".join(
        [facts["checkpoint"], *(f"  {name:<11}{text}" for name, text in lines if text)]
    )


def _table(table: dict[str, Any]) -> str:
    kind, state = "fixed" if table["rows"] else "growing", " and ".join(table["state"])
    size = f"{table['stored_rows']:,} rows of width {table['width']}"
    return f"{table['name']}: {kind}, {size}" + (f", with {state}" if state else "")
