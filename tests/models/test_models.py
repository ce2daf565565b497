"""The built-in models against their definitions, in this process as one worker."""

import numpy as np
import pytest

from tests.support import data


def mlp(weights, name, hidden, layers):
    for i in range(layers):
        hidden = np.maximum(hidden @ weights[f"{name}_{i}/kernel"] + weights[f"{name}_{i}/bias"], 0)
    return hidden


def loss_of(weights, hidden, labels, sample_weights=1.0):
    logits = (hidden @ weights["logit/kernel"] + weights["logit/bias"])[:, 0].astype(np.float64)
    return np.mean(sample_weights * (np.logaddexp(0, logits) - labels * logits))


def scaled_up(trained, *flags):
    """Weights large enough for every part of a model to show in its loss."""
    trained(*flags, "--steps=0", "--final_weights=w.npz")
    random = np.random.default_rng(0)
    weights = {
        n: w if n.endswith("keys") else random.normal(0, 0.5, w.shape)
        for n, w in np.load("w.npz").items()
    }
    np.savez("w.npz", **weights)
    return weights, trained(*flags, "--steps=1", "--initial_weights=w.npz")["losses"][0]


def rows(weights, table, keys):
    return weights[f"{table}/values"][np.searchsorted(weights[f"{table}/keys"], keys)]


def test_dlrm_is_the_published_model(trained, here):
    data.write_table_and_ratings(here)
    flags = ["--model=dlrm", "--bottom_mlp=6-4", "--top_mlp=7,5,1", "--data_filename=lists.file"]
    weights, loss = scaled_up(trained, *flags, "--global_batch_size=60")
    samples = data.read("lists.file")
    bags = np.split(samples["list_0"].keys, np.cumsum(samples["list_0"].lengths))[:-1]
    vectors = [mlp(weights, "bottom", np.log1p(samples["floats"]), 2)]
    vectors += [rows(weights, f"slot_{s}", samples["keys"][:, s, 0]) for s in (0, 1)]
    vectors.append(np.array([rows(weights, "list_0", bag).sum(axis=0) for bag in bags]))
    dots = [(vectors[i] * vectors[j]).sum(axis=1) for i in range(4) for j in range(i)]
    top = mlp(weights, "top", np.column_stack([vectors[0], *dots]), 2)
    assert loss == pytest.approx(
        loss_of(weights, top, samples["labels"], samples["weights"]), rel=1e-5
    )


def test_ncf_is_the_published_model(trained):
    random = np.random.default_rng(0)
    keys, labels = random.integers(0, 9, (20, 2, 1)), random.integers(0, 2, 20)
    flags = [
        "--model=ncf",
        "--global_batch_size=20",
        "--data_filename",
        data.write("pairs", keys, labels, 9),
    ]
    weights, loss = scaled_up(trained, *flags)
    (user_mf, user_mlp), (item_mf, item_mlp) = (
        [rows(weights, f"{side}_{part}", keys[:, slot, 0]) for part in ("mf", "mlp")]
        for slot, side in enumerate(("user", "item"))
    )
    assert (user_mf.shape[1], user_mlp.shape[1], weights["mlp_2/kernel"].shape) == (8, 32, (16, 8))
    hidden = np.hstack([user_mf * item_mf, mlp(weights, "mlp", np.hstack([user_mlp, item_mlp]), 3)])
    assert loss == pytest.approx(loss_of(weights, hidden, labels), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dlrm", "ncf"])
def test_synthetic_data_xla_and_half_precision_on_the_other_models(trained, with_bfloat16, model):
    flags = [f"--model={model}", "--use_synthetic_data", "--global_batch_size=16", "--steps=3"]
    flags += ["--bottom_mlp=4", "--top_mlp=4,1", "--optimizer=sgd", "--learning_rate=0.5"]
    flags += ["--slot_num=3"] * (model == "dlrm")
    plain = trained(*flags, "--run_eagerly")["losses"]
    assert len(set(plain)) == 3
    assert trained(*flags, "--precision=bf16")["losses"] == pytest.approx(plain, rel=0.05)
    assert trained(*flags, "--xla")["losses"] == pytest.approx(plain, rel=1e-5)
