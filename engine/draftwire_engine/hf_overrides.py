"""Applies --hf-overrides to the fields of a config.json."""

from typing import Any

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # Its names before transformers 5, and since.
_LAYERS = "num_hidden_layers"


def override_fields(
    fields: dict[str, Any], overrides: dict[str, Any], *, is_nested: bool = False
) -> dict[str, Any]:
    """As in vLLM, a value replaces the old one whole, but a nested config is merged key by key."""
    if _LAYERS in overrides and _LAYERS not in fields and fields.get("text_config"):
        overrides = dict(overrides)
        overrides["text_config"] = {_LAYERS: overrides.pop(_LAYERS)} | overrides.get(
            "text_config", {}
        )
    merged = fields | _first_layers(fields, overrides.get(_LAYERS)) | overrides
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


def _first_layers(fields: dict[str, Any], count: object) -> dict[str, Any]:
    """The fields that describe each layer, for a model that is cut to its first `count`."""
    if not isinstance(count, int) or not isinstance(before := fields.get(_LAYERS), int):
        return {}
    cut: dict[str, Any] = {
        key: value[:count]
        for key, value in fields.items()
        if key.endswith("layer_types") and isinstance(value, list)
    }
    if by_layer := fields.get("per_layer_config"):
        cut["per_layer_config"] = {key: each for key, each in by_layer.items() if int(key) < count}
    if sharing := fields.get("num_kv_shared_layers"):  # They are the last ones.
        cut["num_kv_shared_layers"] = max(sharing - (before - count), 0)
    return cut
