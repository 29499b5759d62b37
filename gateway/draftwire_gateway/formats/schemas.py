"""Reads what a JSON Schema says of a value's type, for formats whose values do not show it."""

from typing import Any

Schema = dict[str, Any]

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "")


def follow(reference: object, root: Schema) -> Any:
    """What a `$ref` within `root` points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        step = step.replace("~1", "/").replace("~0", "~")
        target = target.get(step) if isinstance(target, dict) else None
    return target


def branches(schema: object, root: Schema) -> list[Schema]:
    """The schema, and all that it refers to or combines."""
    found: dict[int, Schema] = {}
    waiting = [schema]
    while waiting:
        if isinstance(each := waiting.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            waiting.append(follow(each.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(each.get(keyword, []))
    return list(found.values())


def types_of(schema: object, root: Schema) -> set[str]:
    """Empty if it names none."""
    types = set()
    for each in branches(schema, root):
        types |= {name for name in _listed(each.get("type")) if isinstance(name, str)}
        types |= set(map(type_of, _named_values(each)))
        if each.get("nullable") is True:
            types.add("null")
    return types


def names_string(schema: object, root: Schema, text: str) -> bool:
    return any(text in _named_values(each) for each in branches(schema, root))


def property_schema(root: Schema, key: str) -> Schema:
    objects = branches(root, root)
    listed = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
    schemas = [each[key] for each in listed if key in each]
    others = [each.get("additionalProperties") for each in objects]
    return {"anyOf": schemas or others}


def _named_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
