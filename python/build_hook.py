"""Puts what `make install` lays out into the wheel, so that pip lays it out in the same way under its own prefix."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface  # type: ignore[import-not-found]


class InstallHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        top = Path(self.scratch.name)
        # `make dist` has installed already, and packs the same files as a tarball.
        if installed := os.environ.get("RUCX_INSTALLED"):
            shutil.copytree(installed, top, symlinks=True, dirs_exist_ok=True)
        else:
            subprocess.run(["make", "install", f"TOP={top}"], cwd=self.root, check=True)
        # The unit holds the prefix, which only pip will know.
        shutil.rmtree(top / "lib/systemd")
        for link in [path for path in top.rglob("*") if path.is_symlink()]:
            replace_link(link)
        # When it uninstalls, pip leaves behind each folder that holds only folders.
        (top / "lib/rucx/README").write_text("pip installed this folder, and `pip uninstall rucx` removes it.\n")

        build_data["shared_data"] = {str(folder): folder.name for folder in top.iterdir()}
        build_data["pure_python"] = False
        # This tag promises nothing about other machines.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()


def replace_link(link: Path) -> None:
    """Replaces a symbolic link, which a wheel cannot hold, with a text file that leads to the same target.

    A copy would not do: a process could load two copies of a library, each with a state of its own.
    """
    target = os.readlink(link)
    if link.suffix == ".so":
        text, mode = f"/* A linker script, in the place of a symbolic link. */\nINPUT({target})\n", 0o644
    elif link.parent.name == "bin":
        text, mode = f'#!/bin/bash\nexec -a "$0" "$(dirname "$(readlink -f "$0")")/{target}" "$@"\n', 0o755
    else:
        raise ValueError(f"a wheel cannot hold the symbolic link {link}, and nothing is known to stand in for it")
    link.unlink()
    link.write_text(text)
    link.chmod(mode)
