"""Works out, once at load, which requests an engine can serve."""

from tailrace_executor.engine import Capability, Engine
from tailrace_rpc.errors import LoadError

# An engine that declares nothing was written before capabilities existed, when every engine was sent requests
# that need these. Never add to this set: such an engine would silently ignore a newer feature.
_ASSUMED = frozenset(
    {
        Capability.SAMPLING,
        Capability.PENALTIES,
        Capability.BANNED_TOKENS,
        Capability.LOGPROBS,
        Capability.PROMPT_LOGPROBS,
        Capability.CONTEXT_LOGITS,
        Capability.GENERATION_LOGITS,
    }
)
_BLOCK_MOVER_METHODS = ("export_size", "export_blocks", "import_blocks")
_TRAINABLE_MEMBERS = ("is_settled", "set_paused", "check_weights", "update_weights", "sleep", "wake_up")


def capabilities_of(engine: Engine) -> frozenset[Capability]:
    info = engine.info  # An older engine may use a class of its own here, which lacks some of EngineInfo's fields.
    declared = getattr(info, "capabilities", None)
    capabilities = set(_ASSUMED) if declared is None else _read_declared(engine, declared)
    if getattr(info, "takes_adapters", False):
        capabilities.add(Capability.ADAPTERS)
    if info.fingerprint:
        capabilities.add(Capability.KV_TRANSFER)
    return frozenset(capabilities)


def _read_declared(engine: Engine, declared: object) -> set[Capability]:
    if not isinstance(declared, set | frozenset | list | tuple):
        raise LoadError(f"the engine's capabilities must be a set of Capability, not {declared!r}")
    if unknown := [name for name in declared if name not in list(Capability)]:
        raise LoadError(
            f"the engine declares the capability {unknown[0]!r}; the known ones are {', '.join(Capability)}"
        )
    capabilities = set(map(Capability, declared))
    if Capability.IMAGES in capabilities and getattr(engine.info, "image_token_id", None) is None:
        raise LoadError("the engine declares the capability images, but lacks info.image_token_id")
    if Capability.HIDDEN_STATES in capabilities and getattr(engine.info, "hidden_size", 0) <= 0:
        raise LoadError("the engine declares the capability hidden_states, but lacks info.hidden_size")
    # An engine that wraps the torch engine may pass its `info` on without these, and must still load.
    if not all(hasattr(engine, name) for name in _TRAINABLE_MEMBERS):
        capabilities.discard(Capability.WEIGHT_UPDATES)
    if Capability.KV_TRANSFER in capabilities:
        missing = [f"{name}()" for name in _BLOCK_MOVER_METHODS if not hasattr(engine, name)]
        if not engine.info.fingerprint:
            missing.append("info.fingerprint")
        if missing:
            raise LoadError(f"the engine declares the capability kv_transfer, but lacks {', '.join(missing)}")
    return capabilities
