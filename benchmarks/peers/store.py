"""The folder that holds the peers. What is half made there is never taken for whole."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import hf_hub_download, model_info

from bedplate_cpu.host import processor_name

ROOT = Path(__file__).parents[2]
STORE = ROOT / ".peers"
CONSTRAINTS = Path(__file__).with_name("constraints.txt")

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run(*command: str | Path, variables: Mapping[str, str] | None = None) -> None:
    """Run a step of the set-up, and show its output only if it fails."""
    step = subprocess.run(
        command,
        cwd=ROOT,
        env={**os.environ, **NO_TELEMETRY, **(variables or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if step.returncode:
        raise SystemExit(f"{step.stdout}\nThis failed: {' '.join(map(str, command))}")


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    """Return a file or folder. If it is missing, `write` makes it elsewhere and it is moved in."""
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix="partial-") as scratch:
            write(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path


def built(folder: Path, recipe: str, build: Callable[[], None]) -> Path:
    """Return a folder that cannot be moved, building it anew unless `recipe` ran to its end."""
    stamp = folder / "recipe.txt"
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Building {folder}, which may take some minutes", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build()
        stamp.write_text(recipe)
    return folder


def cmake_build(
    source: Path, version: str, folder: Path, targets: Sequence[str], options: Sequence[str]
) -> Path:
    """Return the folder of a build for this processor."""

    def build() -> None:
        run("cmake", "-S", source, "-B", folder, *options)
        run("cmake", "--build", folder, "--target", *targets, "--parallel", str(os.cpu_count()))

    return built(folder, " ".join([version, processor_name(), *options]), build)


def pinned(package: str, constraints: Path = CONSTRAINTS) -> str:
    """Return the requirement, with its version, that a constraints file has for a package."""
    lines = constraints.read_text().splitlines()
    return next(line for line in lines if line.startswith(f"{package}=="))


def environment(
    peer: str, *requirements: str, without: str = "", variables: Mapping[str, str] | None = None
) -> Path:
    """Return the interpreter of a virtual environment. `without` is a dependency to leave out."""
    folder = STORE / peer / "venv"
    python = folder / "bin" / "python"

    def install() -> None:
        run(sys.executable, "-m", "venv", folder)
        pip = (python, "-m", "pip", "install", "--no-compile", "--constraint", CONSTRAINTS)
        run(*pip, *requirements, variables=variables)
        if without:
            run(python, "-m", "pip", "uninstall", "--yes", without)

    built(folder, " ".join(requirements), install)
    return python


@cache
def checkpoint(model: str) -> Path:
    """Return the folder of a published model, which is downloaded if need be."""
    if Path(model).is_dir():
        return Path(model).resolve()

    def list_files(path: Path) -> None:
        info = model_info(model)
        path.write_text(json.dumps([info.sha, [file.rfilename for file in info.siblings or ()]]))

    # Later runs need no network, and keep to the commit from which the peers' formats were made.
    commit, names = json.loads(
        cached(converted("hub", model, "files.json"), list_files).read_text()
    )
    for name in names:
        if name.endswith((".json", ".safetensors", "merges.txt")):
            hf_hub_download(model, name, revision=commit)
    return Path(hf_hub_download(model, "config.json", revision=commit)).parent


def converted(peer: str, model: str, name: str) -> Path:
    """Return where a peer keeps one format of a model."""
    return STORE / peer / "models" / model.strip("/").replace("/", "--") / name
