"""The vLLM plugin. vLLM calls `register` in each of its processes, whether or not Centrifuge is used."""

import logging
from typing import Any

OLDEST, TESTED = (0, 35), (0, 36)
_BACKENDS = {"QUOKA": "QuokaBackend", "QUOKA_TRITON": "QuokaTritonBackend"}


def _backend(name: str) -> Any:
    """Unpickles a back end. A spawned process of vLLM's unpickles its config before it loads any plugin."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[name]


def register() -> None:
    """Names the back ends and the quantization method. Their code is imported when vLLM first needs it."""
    import vllm

    log = logging.getLogger("vllm.centrifuge")
    if (0, 1) < vllm.__version_tuple__[:2] < OLDEST:  # a build without git tags calls itself 0.0 or 0.1
        log.info(
            "Centrifuge's QUOKA and bof4 need vLLM %d.%d or later, and are not registered. Upgrade vLLM to use them.",
            *OLDEST,
        )
        return
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        from centrifuge._bof4.vllm.quantization import BOF4Quantization

        register_quantization_config("bof4")(BOF4Quantization)
        for name in sorted(_BACKENDS.keys() - AttentionBackendEnum.__members__.keys()):
            member = AttentionBackendEnum.register(name, f"centrifuge._quoka.vllm.attention.{_BACKENDS[name]}")
            member.__reduce_ex__ = lambda _, name=name: (_backend, (name,))
    except (ImportError, AttributeError, TypeError) as error:  # must not stop a server that does not use us
        log.warning(
            (
                "Centrifuge's QUOKA and bof4 do not fit this vLLM (%r); they are tested on %d.%d. Install that version "
                "to use them."
            ),
            error,
            *TESTED,
        )
