"""Installs the torch that constraints.txt pins, into the Python that runs this file.

On Linux, the build that pip finds by default requires gigabytes of CUDA libraries. So this asks
for the `+cpu` build by name, which a source that lacks it refuses before anything is downloaded.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
# `make` installs bedplate-cpu meanwhile, and the rest of what that requires only later.
PIP_INSTALL = sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"

NO_CPU_BUILD = """\
Could not fetch {requirement}, the build without CUDA's libraries, through pip or through uv.
Their errors are above. Check the network and try again, or give make one of these:
  TORCH_INDEX_URL=URL   an index that has that build, such as your mirror of PyTorch's
  TORCH=cuda            the default build, which downloads about 3 GB
A container's build takes either with --build-arg."""


def pinned_version() -> str:
    pin = re.search(r"^torch==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE)
    if pin is None:
        raise SystemExit(f"{CONSTRAINTS} needs a line torch==VERSION.")
    return pin[1]


def is_installed(version: str) -> bool:
    """Whether any build of this version is installed."""
    try:
        return importlib.metadata.version("torch").partition("+")[0] == version
    except importlib.metadata.PackageNotFoundError:
        return False


def pip_install(*arguments: str) -> None:
    if status := subprocess.run([*PIP_INSTALL, *arguments]).returncode:
        raise SystemExit(status)


def install_with_uv(requirement: str) -> bool:
    """Install from PyTorch's CPU index, whose address uv knows. Return whether that worked."""
    with TemporaryDirectory() as folder:
        if subprocess.run([*PIP_INSTALL, "--target", folder, "uv>=0.14"]).returncode:
            return False
        uv = Path(folder, "bin", "uv"), "pip", "install", "--python", sys.executable
        like_pip = "--system-certs", "--compile-bytecode"
        command = *uv, *like_pip, "--torch-backend=cpu", "--no-deps", "--no-cache", requirement
        return subprocess.run(command).returncode == 0


def install_cpu_build(version: str) -> None:
    requirement = f"torch=={version}+cpu"
    # pip's own sources come first, since they may be a mirror or a folder of wheels.
    attempt = subprocess.run([*PIP_INSTALL, requirement], stderr=subprocess.PIPE, text=True)
    if attempt.returncode == 0:
        return
    print(f"pip did not install {requirement}, so uv will fetch it from PyTorch.", flush=True)
    if not install_with_uv(requirement):
        raise SystemExit(f"{attempt.stderr}\n{NO_CPU_BUILD.format(requirement=requirement)}")
    pip_install(requirement)  # Its dependencies. uv would not read pip's settings for them.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--index-url", help="take whichever build this index has")
    options = parser.parse_args()
    version = pinned_version()
    index = [f"--index-url={options.index_url}"] if options.index_url else []
    is_linux = sys.platform == "linux"
    if is_linux and options.build == "cuda":
        pip_install(*index, f"torch=={version},!={version}+cpu")
    elif is_linux and not index and not is_installed(version):
        install_cpu_build(version)
    else:
        pip_install(*index, f"torch=={version}")


if __name__ == "__main__":
    main()
