"""The script that installs the system packages."""

import shutil

from tests.support import processes


def test_without_apt_the_exact_command_is_printed(here):
    (here / "id").symlink_to(shutil.which("id"))
    script = processes.ROOT / "tools/install_system_packages.sh"
    done = processes.run([shutil.which("bash"), script], check=False, PATH=str(here))
    assert done.returncode == 1
    assert "apt-get install openmpi-bin libopenmpi-dev g++ cmake" in done.stdout
