"""Bedplate: an LLM inference engine whose hardware support comes from plugins."""

from loguru import logger as _logger

_logger.disable(__name__)
