"""The experimental part of the contract. It may change in any release, whatever `Manifest` says.

A plugin that imports it should pin its version of bedplate-core.
"""

from bedplate.plugin.experimental.adapter import AdapterCheckpoint, LowRank, StoredAdapter
from bedplate.plugin.experimental.chat import Chat, ChatOptions, Reply, ReplyDelta, ReplyReader
from bedplate.plugin.experimental.checkpoint import (
    Checkpoint,
    DescribedModel,
    Remote,
    Repository,
    StoredTensor,
)
from bedplate.plugin.experimental.connector import KvConnector, Prefix, Transfer
from bedplate.plugin.experimental.drafter import Drafter, DrafterFactory
from bedplate.plugin.experimental.entries import KvEntries
from bedplate.plugin.experimental.executor import Executor, Spawn, WorkerProcess
from bedplate.plugin.experimental.pooling import PoolingConfig
from bedplate.plugin.experimental.tokenizer import LoadedTokenizer, encode_within
from bedplate.plugin.experimental.vision import ImageEncoder, ImageSpan, PromptImage, Vision

__all__ = [
    "AdapterCheckpoint",
    "Chat",
    "ChatOptions",
    "Checkpoint",
    "DescribedModel",
    "Drafter",
    "DrafterFactory",
    "Executor",
    "ImageEncoder",
    "ImageSpan",
    "KvConnector",
    "KvEntries",
    "LoadedTokenizer",
    "LowRank",
    "PoolingConfig",
    "Prefix",
    "PromptImage",
    "Remote",
    "Reply",
    "ReplyDelta",
    "ReplyReader",
    "Repository",
    "Spawn",
    "StoredAdapter",
    "StoredTensor",
    "Transfer",
    "Vision",
    "WorkerProcess",
    "encode_within",
]
