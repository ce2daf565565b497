"""The matrix products of a model's step and nothing else: a floor for its time."""

from itertools import pairwise
from typing import Any

from densedemo.bench.programs import common
from densedemo.runtime import loading


def main() -> None:
    parser = common.parser_for(__doc__)
    sizes = {"global_batch_size": 8192, "inputs": 4000, "dense_units": 1024, "num_dense_layers": 6}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--xla", action="store_true")
    parser.add_argument("--towers", help="in place of the demo model: widths, such as 13,64/91,8,1")
    args = parser.parse_args()
    loading.load_tensorflow(verbose=False)
    import tensorflow as tf

    samples = args.global_batch_size
    widths = [args.inputs, *[args.dense_units] * args.num_dense_layers, 1]
    towers = (
        [map(int, each.split(",")) for each in args.towers.split("/")] if args.towers else [widths]
    )
    layers = [
        [tf.random.normal(shape) for shape in ([samples, a], [a, b], [samples, b])]
        for tower in towers
        for a, b in pairwise(tower)
    ]

    def products(inputs: Any, kernel: Any, upstream: Any) -> Any:
        kernel_gradient = tf.matmul(inputs, upstream, transpose_a=True)
        input_gradient = tf.matmul(upstream, kernel, transpose_b=True)
        return inputs @ kernel, kernel_gradient, input_gradient

    @tf.function(autograph=False, jit_compile=args.xla)
    def together(group: list[Any]) -> Any:
        return [products(*layer) for layer in group]

    def step(_: int) -> None:
        # Small products fill the cores only if they run side by side.
        for group in [layers] if args.towers else [[layer] for layer in layers]:
            together(group)

    seconds, _ = common.time_steps(step, args.steps)
    common.write_record(args.output_dir, seconds, samples, ["tensorflow"])


if __name__ == "__main__":
    main()
