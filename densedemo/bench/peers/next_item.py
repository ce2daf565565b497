"""Times SASRec and HSTU in PyTorch, on our own batches, each padded to its longest sequence."""

import argparse
import itertools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from densedemo.bench.programs import common
from densedemo.data.batches.base import Batches, Peers
from densedemo.data.batches.opening import open_batches
from densedemo.data.batches.synthetic import synthetic_sequences
from densedemo.data.samples import Bags, Samples
from densedemo.runtime.host import machine

_WIDTH, _BLOCKS, _DROPOUT, _NEGATIVES, _TEMPERATURE, _TIME_BUCKETS = 50, 2, 0.2, 128, 0.05, 128


def _standardized(x: Tensor) -> Tensor:
    return functional.layer_norm(x, [_WIDTH], eps=1e-6)


class SASRecBlock(nn.Module):
    def __init__(self, _: int) -> None:
        super().__init__()
        self.query, self.attended, self.hidden, self.last = (
            nn.Linear(_WIDTH, _WIDTH) for _ in range(4)
        )
        self.key_and_value = nn.Linear(_WIDTH, 2 * _WIDTH)

    def forward(self, x: Tensor, _: Tensor | None) -> Tensor:
        normal = _standardized(x)
        heads = (
            each[:, None] for each in (self.query(normal), *self.key_and_value(x).chunk(2, -1))
        )
        attended = functional.scaled_dot_product_attention(
            *heads, dropout_p=_DROPOUT, is_causal=True
        )
        x = _standardized(normal + self.attended(attended[:, 0]))
        hidden = functional.dropout(self.hidden(x).relu(), _DROPOUT)
        return x + functional.dropout(self.last(hidden), _DROPOUT)


class HSTUBlock(nn.Module):
    def __init__(self, max_length: int) -> None:
        super().__init__()
        self.projections, self.last = (
            nn.Linear(_WIDTH, 4 * _WIDTH, False),
            nn.Linear(_WIDTH, _WIDTH),
        )
        self.of_distance = nn.Parameter(0.02 * torch.randn(max_length))
        self.of_time = nn.Parameter(0.02 * torch.randn(_TIME_BUCKETS))

    def forward(self, x: Tensor, buckets: Tensor | None) -> Tensor:
        gates, values, queries, keys = functional.silu(self.projections(_standardized(x))).chunk(
            4, -1
        )
        places = torch.arange(x.shape[1])
        scores = queries @ keys.mT + self.of_distance[(places[:, None] - places).abs()]
        if buckets is not None:
            scores = scores + self.of_time.index_select(0, buckets.flatten()).view_as(scores)
        attended = functional.silu(scores).tril() @ values / len(self.of_distance)
        return x + self.last(functional.dropout(gates * _standardized(attended), _DROPOUT))


class Model(nn.Module):
    def __init__(
        self, block: type[nn.Module], items: int, max_length: int, scores_all: bool
    ) -> None:
        super().__init__()
        self.scores_all = scores_all
        self.items = nn.Embedding(items, _WIDTH)
        nn.init.normal_(self.items.weight, std=0.02)
        self.positions = nn.Parameter(torch.randn(max_length, _WIDTH) / _WIDTH**0.5)
        self.blocks = nn.ModuleList(block(max_length) for _ in range(_BLOCKS))

    def forward(self, keys: Tensor, is_item: Tensor, buckets: Tensor | None) -> Tensor:
        """Returns the mean loss of the positions that have a next item."""
        x = self.items(keys[:, :-1]) * _WIDTH**0.5 + self.positions[: keys.shape[1] - 1]
        x = functional.dropout(x, _DROPOUT)
        for block in self.blocks:
            x = block(x, buckets)
        queries = functional.normalize(x[is_item[:, 1:]], dim=-1) / _TEMPERATURE
        positives = keys[:, 1:][is_item[:, 1:]][:, None]
        drawn = torch.randint(self.items.num_embeddings, (len(queries), _NEGATIVES))
        rows, candidates = (
            functional.normalize(self.items.weight, dim=-1),
            torch.cat([positives, drawn], 1),
        )
        if self.scores_all:
            logits = (queries @ rows.T).gather(1, candidates)
        else:
            logits = (functional.embedding(candidates, rows) @ queries[:, :, None])[..., 0]
        logits = logits.masked_fill(functional.pad(drawn == positives, (1, 0)), -torch.inf)
        return -logits.log_softmax(-1)[:, 0].mean()


def _padded(samples: Samples, reads_times: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns a batch's keys, which of them are items, and the buckets of the times between them."""
    lengths = samples["list_0"].lengths
    is_item = np.arange(lengths.max()) < lengths[:, np.newaxis]

    def matrix(bags: Bags) -> Tensor:
        values = np.zeros(is_item.shape, np.int64)
        values[is_item] = bags.keys
        return torch.from_numpy(values)

    buckets = None
    if reads_times and "times" in samples:
        times = matrix(samples["times"])[:, :-1]
        buckets = (2 * (times[:, :, None] - times[:, None]).abs().clamp(min=1).log2()).int()
    return matrix(samples["list_0"]), torch.from_numpy(is_item), buckets


def _batches_for(args: argparse.Namespace) -> Batches:
    if args.data_filename:
        return open_batches([args.data_filename], None, Peers(), args.global_batch_size)
    return synthetic_sequences(args.vocabulary_size, 200, args.global_batch_size, Peers(), seed=0)


def main() -> None:
    parser = common.parser_for(__doc__, ["padded"])
    add = parser.add_argument
    add("--model", choices=["sasrec", "hstu"], required=True)
    add("--optimizer", choices=["adam"])
    add("--data_filename")
    add("--use_synthetic_data", action="store_true")
    add(
        "--scores_all",
        action="store_true",
        help="pick the negatives' logits from those of all items",
    )
    add("--compiled", action="store_true", help="use torch.compile")
    for name, default in (("global_batch_size", 128), ("vocabulary_size", 8192)):
        add(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.set_num_threads(machine.usable_cores())
    data, is_hstu = _batches_for(args), args.model == "hstu"
    assert data.schema.key_ranges
    model = Model(
        HSTUBlock if is_hstu else SASRecBlock,
        data.schema.key_ranges[0][1],
        data.schema.max_length,
        args.scores_all,
    )
    optimizer = torch.optim.Adam(model.parameters(), common.RATE, (0.9, 0.98), fused=True)
    loss_of = torch.compile(model) if args.compiled else model
    # They are made beforehand, with their buckets, so that PyTorch never waits for input.
    steps = range(min(args.steps, data.steps_per_epoch))
    batches = itertools.cycle([_padded(data.train_batch(0, step), is_hstu) for step in steps])
    losses: list[float] = []

    def step() -> None:
        optimizer.zero_grad()
        loss = loss_of(*next(batches))
        loss.backward()
        optimizer.step()
        losses.append(float(loss.detach()))

    seconds = [common.seconds_of(step) for _ in range(args.steps)]
    common.write_record(args.output_dir, seconds, args.global_batch_size, ["torch"], losses=losses)


if __name__ == "__main__":
    main()
