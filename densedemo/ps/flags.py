"""The flags for parameter servers, and the checks of other flags beside them."""

import argparse
from dataclasses import dataclass

from densedemo import limits
from densedemo.console import natural, up_to
from densedemo.errors import DenseDemoError
from densedemo.flags import flag
from densedemo.ps.cluster.pod import detect_pod


def _protocol(text: str) -> str:
    if text in ("grpc++", "star_server"):
        raise argparse.ArgumentTypeError(
            f"must be grpc; {text} is DeepRec's own, and stock TensorFlow lacks it"
        )
    if text != "grpc":
        raise argparse.ArgumentTypeError(f"must be grpc; {text} is unknown")
    return text


@dataclass(frozen=True)
class ServerConfig:
    """Parameter servers (run_ps)."""

    num_ps: int | None = flag(
        None, "start a whole job on this host, with so many servers", up_to(limits.DEVICES)
    )
    num_workers: int | None = flag(
        None, "the workers of the job that --num_ps starts (default: 1)", up_to(limits.DEVICES)
    )
    sync: bool = flag(False, "divide each batch among the workers, as is done by default")
    asynchronous: bool = flag(
        False, "give each worker batches of its own, and wait for none", also=["async"]
    )
    max_staleness: int | None = flag(
        None,
        "train as --async does, but apply at most N other batches between a worker's reading the "
        "weights and the arrival of its gradients",
        natural,
        metavar="N",
    )
    protocol: str = flag("grpc", "how the pods talk; only grpc is accepted", _protocol)
    input_layer_partitioner: int = flag(
        0,
        "give a fixed table only as many servers as it has slices of this size (default: all servers)",
        natural,
        metavar="MiB",
    )
    dense_layer_partitioner: int = flag(
        0, "the same for the dense weights, which are sliced as one vector", natural, metavar="KiB"
    )

    @property
    def is_synchronous(self) -> bool:
        return self.sync or not (self.asynchronous or self.max_staleness is not None)


def check_flags(flags: argparse.Namespace, is_run_ps: bool) -> None:
    """Refuses flags that contradict each other, and those that only `run_ps` can follow."""
    if flags.sync and flags.max_staleness:
        raise DenseDemoError("--sync and --max_staleness exclude each other. Give one of them.")
    if not is_run_ps:
        for name in ("num_ps", "num_workers", "max_staleness"):
            if getattr(flags, name) is not None:
                raise DenseDemoError(f"--{name} is for run_ps. Leave it out.")
        if flags.asynchronous:
            raise DenseDemoError("--async is for run_ps. Leave it out.")
    elif flags.asynchronous and flags.sync:
        raise DenseDemoError("--sync and --async exclude each other. Give one of them.")
    elif flags.num_ps or detect_pod():
        _check_supported(flags)
    elif flags.num_workers:  # Without any server, run_ps is a lone worker.
        raise DenseDemoError("--num_workers needs servers for them. Give --num_ps.")


def _check_supported(flags: argparse.Namespace) -> None:
    unsupported = {
        "--profile": flags.profile,
        "--run_eagerly": flags.run_eagerly,
        "--num_devices": flags.num_devices,
        "--accumulation_steps": flags.accumulation_steps > 1,
        "--precision=fp16": flags.precision == "fp16",
        f"--placement={flags.placement}": flags.placement in ("auto", "replicated"),
        f"--kernels={flags.kernels}": flags.kernels not in ("auto", "native"),
        "--device=gpu": flags.device == "gpu",
        "--max_staleness with --tf": flags.tf and flags.max_staleness is not None,
        "--global_clipnorm with --tf": flags.tf and flags.global_clipnorm,
    }
    for what, is_given in unsupported.items():
        if is_given:
            raise DenseDemoError(
                f"parameter servers do not take {what}. Leave it out, or use a run_sok_* runner."
            )
