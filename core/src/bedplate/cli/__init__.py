"""The `bedplate` command. Only the names exported here are public."""

from bedplate.checkpoint.fingerprint import ModelChecksum
from bedplate.cli.engine_flags import EngineFlags
from bedplate.cli.process import main

__all__ = ["EngineFlags", "ModelChecksum", "main"]
