"""A single-machine Ray cluster, which a supervisor process keeps alive for the driver.

Run as a script, this module is that supervisor.
"""

from __future__ import annotations

import logging
import os
import secrets
import select
import site
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from bedplate.plugin import DeviceError

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Keeps Ray on loopback, on Linux too despite the name. Ray reads it on import."""
# Declare plenty of CPUs: as under `mp`, ranks share whatever cores there are.
_ANY_NUMBER_OF_CPUS = 4096
_POLL_S = 0.5


class LocalCluster:
    """Starts the supervisor, and reads the cluster's address from it."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        user_base = {"PYTHONUSERBASE": site.getuserbase()}  # The supervisor changes HOME.
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            env={**os.environ, **user_base, **variables, "RAY_USAGE_STATS_ENABLED": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            text=True,
        )
        assert self._supervisor.stdout
        self.address = self._supervisor.stdout.readline().strip()
        if not self.address:
            self.close()
            raise DeviceError("A local Ray cluster did not start. Ray's message is on stderr.")

    def close(self) -> None:
        # Send a line rather than just EOF: a fork of this process may be holding the pipe open.
        self._supervisor.communicate("\n")


def _default_token_path() -> Path:
    """Return the auth token file that the driver reads. Like `ray.init`, creates it if missing."""
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_hex(), end="", file=draft, flush=True)
            path.hardlink_to(draft.name)
    return path


def _supervise(driver: int) -> None:
    """Start the cluster, print its address, and stop it when the driver says so or dies."""
    answer, sys.stdout = sys.stdout, sys.stderr
    with TemporaryDirectory(prefix="ray-", dir="/tmp") as home:  # Sockets need short paths.
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage
        # reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n", encoding="utf-8")
        if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(_default_token_path())
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_enable_worker_prestart="0")
        import ray

        context = ray.init(
            "local",
            num_cpus=_ANY_NUMBER_OF_CPUS,
            include_dashboard=False,
            object_store_memory=256 << 20,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        try:
            print(context.address_info["gcs_address"], file=answer, flush=True)
            while os.getppid() == driver and not select.select([sys.stdin], [], [], _POLL_S)[0]:
                pass
        finally:
            ray.shutdown()


if __name__ == "__main__":
    _supervise(int(sys.argv[1]))
