"""The experimental part of the contract. It may change in any release, whatever `Manifest` says.

A plugin that imports it should pin its version of bedplate-core.
"""

from bedplate.plugin.experimental.connector import KvConnector, Prefix
from bedplate.plugin.experimental.drafter import Drafter
from bedplate.plugin.experimental.executor import Executor, Spawn, WorkerProcess

__all__ = ["Drafter", "Executor", "KvConnector", "Prefix", "Spawn", "WorkerProcess"]
