"""The plugin's switches, as users write them in an engine's configuration."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Settings:
    gdn_decode: bool = True  # and verify
    allow_untested_engine: bool = False
    deferred_state: bool = True
    mamba_decode: bool = True  # and verify
    fp8_attention: bool = True
    short_prefill_attention: bool = False  # though the engine's is faster there
    gdn_prefill: bool = True
    kda_decode: bool = True  # and verify
    kda_prefill: bool = True

    def why_off(self, switch: str) -> str | None:
        return None if getattr(self, switch) else f"switched off by {switch}"

    @classmethod
    def parse(cls, given: object) -> "Settings":
        known = [field.name for field in fields(cls)]
        if not isinstance(given, dict):
            raise ValueError(
                f'ebbtide: settings must be an object, such as {{"gdn_decode": false}}, '
                f"got {given!r}"
            )
        for key, value in given.items():
            if key not in known:
                raise ValueError(
                    f"ebbtide: unknown setting {key!r}; the known ones are {', '.join(known)}"
                )
            if not isinstance(value, bool):
                raise ValueError(f"ebbtide: setting {key!r} must be true or false, got {value!r}")
        return cls(**given)
