"""Times the matrix products of a model's step and nothing else, which gives a floor for the step."""

from itertools import pairwise

from densedemo.arrays import Nest, Tensor
from densedemo.bench.programs import common
from densedemo.runtime import loading


def main() -> None:
    parser = common.parser_for(__doc__, ["matmuls"])
    sizes = {"global_batch_size": 8192, "inputs": 4000, "dense_units": 1024, "num_dense_layers": 6}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--xla", action="store_true")
    parser.add_argument(
        "--towers",
        help="in place of the demo model: widths, such as 13,64/91,8,1. A tower that is applied to 25 "
        "items of each sample is written as 25x72,80",
    )
    args = parser.parse_args()
    loading.load_tensorflow(verbose=False)
    import tensorflow as tf

    samples = args.global_batch_size
    towers = [(samples, [args.inputs, *[args.dense_units] * args.num_dense_layers, 1])]
    if args.towers:
        towers = [_rows_and_widths(tower, samples) for tower in args.towers.split("/")]
    layers = []
    for rows, widths in towers:
        for inputs, units in pairwise(widths):
            shapes = [rows, inputs], [inputs, units], [rows, units]
            layers.append(list(map(tf.random.normal, shapes)))
    # Small products fill the cores only if they run side by side.
    groups = [layers] if args.towers else [[layer] for layer in layers]

    def products(inputs: Tensor, kernel: Tensor, upstream: Tensor) -> Nest:
        kernel_gradient = tf.matmul(inputs, upstream, transpose_a=True)
        input_gradient = tf.matmul(upstream, kernel, transpose_b=True)
        return inputs @ kernel, kernel_gradient, input_gradient

    @tf.function(autograph=False, jit_compile=args.xla)
    def together(group: list[list[Tensor]]) -> Nest:
        return [products(*layer) for layer in group]

    def step() -> None:
        for group in groups:
            together(group)

    seconds = [common.seconds_of(step) for _ in range(args.steps)]
    common.write_record(args.output_dir, seconds, samples, ["tensorflow"])


def _rows_and_widths(tower: str, samples: int) -> tuple[int, list[int]]:
    items, _, widths = tower.rpartition("x")
    return round(samples * float(items or 1)), list(map(int, widths.split(",")))


if __name__ == "__main__":
    main()
