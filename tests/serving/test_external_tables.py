"""Rows in a mapped file, and updates that cost by their own size."""

import gc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.serving.manifest import read_manifest
from tests.support.catalog import KEYS, Catalog
from tests.support.tiers import case, on_native_kernels

pytestmark = pytest.mark.slow


@on_native_kernels
@pytest.mark.parametrize("quantize", [case(None, release=True), case("fp16", release=True), "int8"])
def test_both_kinds_of_tables_follow_their_updates_bit_for_bit(engine, here, quantize):
    """The small updates stay in the overlay, or in levels that are merged. The large one is folded in."""
    import tensorflow as tf

    from densedemo.serving.server.model import Model

    def scores(model):
        return model.call(model.signatures["serving_default"], {"key": KEYS})["output"].ravel()

    catalog, kinds = Catalog(), ("internal", "external")
    older = catalog.learn(350)
    for kind in kinds:
        densedemo.export(older, kind, quantize=quantize, tables=kind, updatable=kind == "internal")
    models = [Model(1, Path(kind)) for kind in kinds]
    for number, count in enumerate([5, 4, 200, 3]):
        newer = catalog.learn(count)
        for kind, model in zip(kinds, models, strict=True):
            folder = Path(f"{kind}{number}")
            densedemo.export(newer, folder, quantize=quantize, tables=kind, since=older)
            model.update(folder, read_manifest(folder))
        assert scores(models[0]).tobytes() == scores(models[1]).tobytes()
        tolerance = {None: 1e-6, "fp16": 2e-3, "int8": 2e-2}[quantize]
        np.testing.assert_allclose(scores(models[1]), catalog.scores(), atol=tolerance)
        assert [table.rows for table in read_manifest(folder).tables] == [
            pytest.approx(count, abs=count / 2),
            pytest.approx(count, abs=1),
        ]
        older = newer
    with pytest.raises(DenseDemoError, match="for another --quantize or --tables"):
        models[0].update(folder, read_manifest(folder))
    with pytest.raises(tf.errors.FailedPreconditionError, match="only `densedemo serve` maps them"):
        (loaded := tf.saved_model.load("external")).signatures["keys"](key=tf.constant(KEYS))
    assert set(loaded.signatures) == {"serving_default", "keys", "update", "attach"}


@pytest.mark.parametrize("quantize", [None, "fp16", "int8"])
def test_levels_hold_what_a_dict_would_and_let_go_of_replaced_files(cluster, here, quantize):
    from densedemo.serving import quantization
    from densedemo.serving.external import library
    from densedemo.serving.external.levels import GONE, FilePlan, map_levels
    from densedemo.serving.external.snapshots import Snapshot

    random, expected, files = np.random.default_rng(0), {}, []
    universe = np.array([*range(-20, 60), -(2**63), 2**63 - 1])

    def level(count):
        keys, gone = np.split(random.choice(universe, count + count // 3, replace=False), [count])
        values = (
            random.normal(size=(count, 5)) * 10.0 ** random.integers(-7, 4, (count, 1))
        ).astype("f")
        stored, *ranges = matrices = quantization.encode(values, quantize, "t")
        rows = np.hstack([matrix.view(np.uint8) for matrix in matrices])
        plan, path = FilePlan(), Path(str(len(files)))
        plan.add(count, rows.shape[1], len(gone))
        (written,) = plan.create(path)
        written.rows[:] = rows
        written.insert(np.append(keys, gone), np.append(np.arange(count) + 1, [GONE] * len(gone)))
        decoded = ranges[0][:, :1] + ranges[0][:, 1:] * stored if ranges else stored.astype("f")
        expected.update(dict(zip(keys, decoded.tolist(), strict=True)) | dict.fromkeys(gone))
        levels = map_levels(path, plan.layouts)
        files.append(weakref.ref(levels[0].rows))
        return levels

    snapshot, open_files = Snapshot.of(level(40)), psutil.Process().num_fds()
    for count in random.integers(0, 12, 200).tolist():
        snapshot = snapshot.after(level(count))
        form = [0, library.TYPES.index(quantize), 5]
        rows, found = library.ops().dense_demo_external_rows([snapshot.number], form, universe)
        answers = [
            row if is_found else None
            for row, is_found in zip(rows.numpy().tolist(), found.numpy(), strict=True)
        ]
        assert answers == list(map(expected.get, universe))
    gc.collect()
    assert sum(file() is not None for file in files) < 50
    assert psutil.Process().num_fds() <= open_files
    assert Path("/proc/self/maps").read_text().count(str(here)) < 50
