"""Attaches hooks through SGLang's registry, which only logs one that fails."""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

_registered: set[str] = set()


def attach(hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Each hook takes its target and then the target's arguments."""
    for target in sorted(hooks.keys() - _registered):
        _registered.add(target)
        # The registry skips a target that it has patched, as it may have for another plugin.
        earlier = HookRegistry._hooks.pop(target, []) if target in HookRegistry._patched else []
        HookRegistry._patched.discard(target)
        source = HookSource("ebbtide", "ebbtide")
        HookRegistry.register(target, hooks[target], HookType.AROUND, source=source)
        HookRegistry.apply_hooks()
        HookRegistry._hooks[target][:0] = earlier
    if failed := sorted(hooks.keys() - HookRegistry._patched):
        raise RuntimeError(
            f"ebbtide: the hook on {', '.join(failed)} didn't apply; SGLang has logged why above"
        )
