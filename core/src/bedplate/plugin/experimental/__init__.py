"""The experimental part of the contract. It may change in any release, whatever `Manifest` says.

A plugin that imports it should pin its version of bedplate-core.
"""

from bedplate.plugin.experimental.adapter import AdapterCheckpoint, LowRank, StoredAdapter
from bedplate.plugin.experimental.chat import Chat, ChatOptions, Reply, ReplyDelta, ReplyReader
from bedplate.plugin.experimental.checkpoint import (
    Checkpoint,
    DescribedModel,
    Repository,
    StoredTensor,
)
from bedplate.plugin.experimental.connector import KvConnector, Prefix
from bedplate.plugin.experimental.drafter import Drafter, DrafterFactory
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
    "LoadedTokenizer",
    "LowRank",
    "PoolingConfig",
    "Prefix",
    "PromptImage",
    "Reply",
    "ReplyDelta",
    "ReplyReader",
    "Repository",
    "Spawn",
    "StoredAdapter",
    "StoredTensor",
    "Vision",
    "WorkerProcess",
    "encode_within",
]
