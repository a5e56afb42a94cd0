"""The vLLM plugin. Every vLLM process calls ``register``, so this module imports nothing that can fail."""

import logging
import re
from importlib import metadata

NAME = "skinnygemm"
# The minor releases that the tests run on. The interfaces that the plugin uses can change with each.
TESTED = [(0, 35), (0, 36)]

# Under vLLM's logger, to have its handler and its level.
logger = logging.getLogger(f"vllm.{NAME}")


def _series() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", metadata.version("vllm"))[:2]))


def versions() -> str:
    tested = " and ".join(f"{major}.{minor}" for major, minor in TESTED)
    return f"it is tested with vLLM {tested}, and this is {metadata.version('vllm')}"


def warn_if_untested() -> None:
    if _series() not in TESTED:
        logger.warning("--quantization %s is tried, though %s.", NAME, versions())


def register() -> None:
    """Offer ``--quantization skinnygemm``, or say why not. vLLM starts either way."""
    try:
        if _series() >= TESTED[0]:
            from vllm.model_executor.layers.quantization import register_quantization_config

            from skinnygemm._vllm._config import SkinnygemmConfig

            register_quantization_config(NAME)(SkinnygemmConfig)
            return
        cause = f"{versions()}, which is older"
    except Exception as error:
        cause = f"it does not fit this build of vLLM: {error!r}"
    logger.warning("--quantization %s is not available, as %s. Nothing else is affected.", NAME, cause)
