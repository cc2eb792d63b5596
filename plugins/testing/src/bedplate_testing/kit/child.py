"""The process in which the checks run. It reports to `driver` in lines of JSON."""

from __future__ import annotations

import json
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path

from loguru import logger

from bedplate.plugin import BedplateError
from bedplate_testing.kit.catalog import CHECKS
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.real_model import measure_model
from bedplate_testing.kit.target import Target
from bedplate_testing.kit.verdict import run_check


def main() -> None:
    # SDKs print as they please, even from C, so the reports get a descriptor of their own.
    reports = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    logger.enable("bedplate")

    def send(kind: str, content: object = None) -> None:
        print(json.dumps([kind, content]), file=reports, flush=True)

    def run(name: str) -> None:
        send("begin")
        send("result", asdict(run_check(CHECKS[name], lab)))

    job = json.loads(sys.argv[1])
    if "model" in job:
        try:
            send("model", measure_model(Target(**job["target"]), job["model"]))
        except BedplateError as error:
            send("model", {"error": str(error)})
        send("end")
        return
    lab = Lab(Target(**job["target"]), Path(job["folder"]))
    names = job["names"]
    if "probe" in names:
        run(names.pop(0))
    try:
        if job["takes_device"]:
            send("subject", asdict(lab.open()))
        else:
            lab.choose_limits()
    except BedplateError as error:
        send("error", str(error))
        return
    for name in names:
        run(name)
    send("end")
    lab.close()


def _die_with_parent() -> None:
    """The parent holds stdin open, and writes nothing to it."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
