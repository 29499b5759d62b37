"""Applies --hf-overrides to the fields of a config.json."""

from typing import Any

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers 5 renamed the first to the second.
# transformers 5 also keeps these in `rope_parameters`. They describe the model, not its scaling.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
_LAYERS = "num_hidden_layers"
# A field whose name ends so has an item for each layer.
_BY_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern", "block_configs")
# In a multimodal config these belong to the text model.
_TEXT_ONLY = (*_ROPE_KEYS, *_ROPE_BASICS, _LAYERS)


def override_fields(
    fields: dict[str, Any], overrides: dict[str, Any], *, is_nested: bool = False
) -> dict[str, Any]:
    """As in vLLM, a value replaces the old one whole, but a nested config is merged key by key."""
    overrides = _placed(fields, overrides)
    merged = fields | _first_layers(fields, overrides.get(_LAYERS)) | overrides
    for key, value in overrides.items():
        is_merged = is_nested or key.endswith("_config")
        if is_merged and isinstance(value, dict) and isinstance(fields.get(key), dict):
            merged[key] = override_fields(fields[key], value, is_nested=True)
    is_config = not is_nested or "hidden_size" in fields
    if is_config and overrides.keys() & {*_ROPE_KEYS, *_ROPE_BASICS}:
        merged["rope_parameters"] = _rope(fields, overrides, merged)
        merged.pop("rope_scaling", None)
    return merged


def _placed(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Puts each override where transformers reads it. Elsewhere the file's value would win."""
    placed = dict(overrides)
    for old, new in (("torch_dtype", "dtype"), ("type", "rope_type")):
        if old in placed and new in fields:
            placed.setdefault(new, placed[old])
    if text := fields.get("text_config"):
        moved = {key: placed.pop(key) for key in _TEXT_ONLY if key in placed}
        shared = (placed.keys() & text.keys()) - {"model_type", "architectures"}
        if inner := moved | {key: value for key, value in placed.items() if key in shared}:
            placed["text_config"] = inner | placed.get("text_config", {})
    return placed


def _rope(
    fields: dict[str, Any], overrides: dict[str, Any], merged: dict[str, Any]
) -> dict[str, Any]:
    """The file and the overrides may differ in spelling. transformers would then drop one of them,
    or fall back to the family's defaults."""
    old: dict[str, Any] = next(filter(None, map(fields.get, _ROPE_KEYS)), {})
    new = next((merged[key] or {} for key in _ROPE_KEYS if key in overrides), old)
    if kinds := [key for key, value in old.items() if isinstance(value, dict)]:
        if new.keys() != set(kinds) or overrides.keys() & _ROPE_BASICS:
            raise ValueError(
                f"--hf-overrides must give its rope_parameters for each of {', '.join(kinds)}"
            )
        return new
    places = overrides, new, old, fields
    return new | {
        name: value
        for name in _ROPE_BASICS
        if (value := next(filter(None, (each.get(name) for each in places)), None))
    }


def _first_layers(fields: dict[str, Any], count: object) -> dict[str, Any]:
    """Returns the per-layer fields of a model that is cut to its first `count` layers."""
    if not isinstance(count, int):
        return {}
    cut: dict[str, Any] = {
        key: value[:count]
        for key, value in fields.items()
        if key.endswith(_BY_LAYER) and isinstance(value, list | str)
    }
    if by_layer := fields.get("per_layer_config"):
        cut["per_layer_config"] = {key: each for key, each in by_layer.items() if int(key) < count}
    if sharing := fields.get("num_kv_shared_layers"):  # The layers that share KV come last.
        cut["num_kv_shared_layers"] = max(sharing - (fields.get(_LAYERS, count) - count), 0)
    return cut
