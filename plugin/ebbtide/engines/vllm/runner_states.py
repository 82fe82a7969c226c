"""The classes in which vLLM's runner keeps a model's state, and what each does behind our layers.

Testing a class's name first spares other models its import.
"""

from ebbtide.engines.vllm import api

SPECIALIZED_STEPS = "vLLM's specialized decode takes the steps of small batches"
REMEDY = '{"policy": {"kda": ""}} in --additional-config gives them to ebbtide'


def has_specialized_steps(state: object) -> bool:
    """GLM has these by default, where vLLM supports them. They read and write live states."""
    if type(state).__name__ == "Glm5NextModelState" and isinstance(state, api.Glm5NextModelState):
        decode = state.language_model.specialized_decode
        return bool(decode and decode.kda)
    return False


def undeferred_reason(state: object) -> str | None:
    """A class that we haven't read may bypass the commit."""
    name = type(state).__name__
    if has_specialized_steps(state):
        return f"{SPECIALIZED_STEPS}; {REMEDY}"
    if name == "KimiK3ModelState" and isinstance(state, api.KimiK3ModelState):
        is_known = state.language_model.specialized_decode is None
    else:
        is_known = (
            type(state) is api.MambaHybridModelState
            or (name == "Glm5NextModelState" and isinstance(state, api.Glm5NextModelState))
            or (name == "Qwen4ExpModelState" and isinstance(state, api.Qwen4ExpModelState))
        )
    return None if is_known else f"the runner keeps its state in {name}"
