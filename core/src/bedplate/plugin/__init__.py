"""The contract: all that a device or runner plugin imports. Importing it does not import torch.

Only the names exported here are public; the modules that hold them may move.
"""

from bedplate.plugin.cache import PLAIN_LAYOUT, Cache
from bedplate.plugin.config import Adjustment, Config, Placement
from bedplate.plugin.device import Capabilities, Device, MemoryReading, Probe, Profiler
from bedplate.plugin.errors import (
    BedplateError,
    ContextLengthError,
    DeviceError,
    EngineError,
    ModelError,
    OutOfMemoryError,
    PluginError,
    RequestError,
    SettingsError,
    UnsupportedError,
)
from bedplate.plugin.hookspecs import hookimpl
from bedplate.plugin.manifest import CONTRACT_VERSION, Logger, Manifest
from bedplate.plugin.memory import BudgetItem, CacheCost, MemoryBudget, MemoryLimit, format_bytes
from bedplate.plugin.model import Layer, Model
from bedplate.plugin.ops import Ops
from bedplate.plugin.reply import CallSyntax, ReplyFormat, ReplyPart, ReplySpec, Tool, split_pattern
from bedplate.plugin.runner import MemoryTag, Progress, Runner, RunStep, WarmUp
from bedplate.plugin.sampling import (
    BackgroundProcessor,
    LogitsProcessor,
    SamplingParams,
    SequenceStart,
)
from bedplate.plugin.settings import DTYPE_BYTES, DType, Options, Settings
from bedplate.plugin.spec import (
    ALL_LAYERS,
    Activation,
    AttentionSpec,
    EncoderAttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    LayerSpec,
    Mamba2Spec,
    ModelSpec,
    RecurrentSpec,
    RopeSpec,
    Task,
)
from bedplate.plugin.step import Batch, GroupShape, SequenceRun, SequenceShape, Step, StepKind
from bedplate.plugin.weights import (
    PortableWeight,
    SavedTensor,
    Section,
    Sharding,
    Split,
    Weight,
    WeightRole,
    WeightSource,
    WeightSpec,
)

__all__ = [
    "ALL_LAYERS",
    "CONTRACT_VERSION",
    "DTYPE_BYTES",
    "PLAIN_LAYOUT",
    "Activation",
    "Adjustment",
    "AttentionSpec",
    "BackgroundProcessor",
    "Batch",
    "BedplateError",
    "BudgetItem",
    "Cache",
    "CacheCost",
    "CallSyntax",
    "Capabilities",
    "Config",
    "ContextLengthError",
    "DType",
    "Device",
    "DeviceError",
    "EncoderAttentionSpec",
    "EngineError",
    "ExpertsSpec",
    "GatedDeltaSpec",
    "GroupShape",
    "LatentAttentionSpec",
    "Layer",
    "LayerSpec",
    "Logger",
    "LogitsProcessor",
    "Mamba2Spec",
    "Manifest",
    "MemoryBudget",
    "MemoryLimit",
    "MemoryReading",
    "MemoryTag",
    "Model",
    "ModelError",
    "ModelSpec",
    "Ops",
    "Options",
    "OutOfMemoryError",
    "Placement",
    "PluginError",
    "PortableWeight",
    "Probe",
    "Profiler",
    "Progress",
    "RecurrentSpec",
    "ReplyFormat",
    "ReplyPart",
    "ReplySpec",
    "RequestError",
    "RopeSpec",
    "RunStep",
    "Runner",
    "SamplingParams",
    "SavedTensor",
    "Section",
    "SequenceRun",
    "SequenceShape",
    "SequenceStart",
    "Settings",
    "SettingsError",
    "Sharding",
    "Split",
    "Step",
    "StepKind",
    "Task",
    "Tool",
    "UnsupportedError",
    "WarmUp",
    "Weight",
    "WeightRole",
    "WeightSource",
    "WeightSpec",
    "format_bytes",
    "hookimpl",
    "split_pattern",
]
