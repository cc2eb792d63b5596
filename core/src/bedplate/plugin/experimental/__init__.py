"""The experimental part of the contract. It may change in any release, whatever `Manifest` says.

A plugin that imports it should pin its version of bedplate-core.
"""

from bedplate.plugin.experimental.drafter import Drafter

__all__ = ["Drafter"]
