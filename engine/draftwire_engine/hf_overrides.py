"""Applies --hf-overrides to the fields of a config.json."""

from typing import Any

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # Its names before transformers 5, and since.


def override_fields(
    fields: dict[str, Any], overrides: dict[str, Any], *, is_nested: bool = False
) -> dict[str, Any]:
    """As in vLLM, a value replaces the old one whole, but a nested config is merged key by key."""
    merged = fields | overrides
    for key, value in overrides.items():
        is_merged = is_nested or key.endswith("_config")
        if is_merged and isinstance(value, dict) and isinstance(fields.get(key), dict):
            merged[key] = override_fields(fields[key], value, is_nested=True)
    is_config = not is_nested or "hidden_size" in fields
    if is_config and overrides.keys() & {*_ROPE_KEYS, "rope_theta"}:
        # The file and the overrides may differ in spelling. transformers would then drop one of
        # them, or fall back to the family's default theta.
        old: dict[str, Any] = next(filter(None, map(fields.get, _ROPE_KEYS)), {})
        new = next((merged[key] or {} for key in _ROPE_KEYS if key in overrides), old)
        thetas = (each.get("rope_theta") for each in (overrides, new, old, fields))
        theta = next(filter(None, thetas), None)
        merged.pop("rope_scaling", None)
        merged["rope_parameters"] = new | ({"rope_theta": theta} if theta else {})
    return merged
