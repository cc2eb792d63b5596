"""The `bedplate` command. Only the names exported here are public."""

from bedplate.cli.engine_flags import EngineFlags
from bedplate.cli.process import main
from bedplate.models.checksum import ModelChecksum

__all__ = ["EngineFlags", "ModelChecksum", "main"]
