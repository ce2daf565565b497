"""Installs conda-forge's CUDA 12 compiler, for the drivers and GPUs that CUDA 13 has dropped.

pip has a whole nvcc only for CUDA 13. The packages are fetched by rattler, so no conda is needed.
"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from densedemo import console
from densedemo.errors import DenseDemoError
from densedemo.files import scratch_folder
from densedemo.install.cuda import trial_failure
from densedemo.kernels import compilers
from densedemo.runtime.host import cuda_toolkits, nvml
from densedemo.runtime.host.cuda_toolkits import OLDEST_CUDA, Toolkit

CHANNEL = "conda-forge"
PACKAGE = "cuda-nvcc-impl=12.9"
_BY_HAND = f"run `conda create -p DIR -c {CHANNEL} {PACKAGE}`, and point CUDA_HOME to DIR"


def install(channel: str = CHANNEL) -> Toolkit:
    """Returns an nvcc that suits this host's driver and GPUs, after installing one if none does.

    A host with no driver prepares for other hosts, so there only CUDA 12 counts as suitable.
    """
    driver = compilers.driver_cuda() or OLDEST_CUDA
    versions = (gpu.capability for gpu in nvml.gpus() if gpu.capability)
    capabilities = [10 * major + minor for major, minor in versions]
    home = cuda_toolkits.OWN_HOME
    with suppress(DenseDemoError):
        return compilers.choose_toolkit(capabilities, driver)
    try:
        if driver >= OLDEST_CUDA:  # Otherwise no compiler helps, as the choice below will say.
            _install_into(home, channel)
    except OSError as error:
        raise DenseDemoError(
            f"nvcc cannot be installed in {home} ({error}). Mend that, or {_BY_HAND}."
        ) from error
    try:
        return compilers.choose_toolkit(capabilities, driver)
    except DenseDemoError as error:
        raise DenseDemoError(f"{error}.") from error


def check(toolkit: Toolkit) -> None:
    """Finds out now, and not in the first job, whether nvcc accepts this host's C++ compiler."""
    if failure := trial_failure(toolkit, compiler=None):
        raise DenseDemoError(
            f"{toolkit} {failure}. It needs a g++ that it supports (up to version 14 for CUDA "
            "12.9): install one, and point NVCC_CCBIN to it if it is not the default."
        )


def _install_into(home: Path, channel: str) -> None:
    """Installs nvcc so that `home` appears whole or not at all. Of several processes, one downloads."""
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        with suppress(DenseDemoError):
            cuda_toolkits.describe(home)
            return
        with scratch_folder(home.parent) as scratch:
            staged = asyncio.run(_download(channel, scratch, home))
            if home.exists():  # Its nvcc does not run.
                shutil.rmtree(home)
            staged.rename(home)


async def _download(channel: str, scratch: Path, home: Path) -> Path:
    """Returns a folder in `scratch` that holds the compiler, and works once it is moved to `home`."""
    try:
        import rattler
        from rattler import exceptions
    except ImportError as error:
        raise DenseDemoError(
            "installing nvcc takes py-rattler. Install densedemo's cuda or nvcc extra (in a "
            f"checkout: pip install '.[cuda]'), or {_BY_HAND}."
        ) from error
    console.info(f"Installing {PACKAGE} from {channel}; this downloads about 100 MB, once.")
    try:
        records = await rattler.solve(
            [channel],
            [PACKAGE],
            gateway=rattler.Gateway(cache_dir=scratch / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            scratch / "staged",
            cache_dir=scratch / "packages",
            alternative_target_prefix=home,
            show_progress=False,
        )
    except (
        exceptions.GatewayError,
        exceptions.InstallerError,
        exceptions.InvalidChannelError,
        exceptions.SolverError,
    ) as error:
        raise DenseDemoError(
            f"{PACKAGE} cannot be installed from {channel} ({' '.join(str(error).split())}). Run "
            "this on a host that reaches the channel, or name a mirror with --channel."
        ) from error
    return scratch / "staged"
