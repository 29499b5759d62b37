"""Serves an adapter that is given in place of a model."""

from typing import Any

from draftwire.lora_modules import LoraModule


def with_base(values: dict[str, Any]) -> dict[str, Any]:
    """If the model is an adapter, returns flags that load its base and serve it as the model."""
    from draftwire_engine.checkpoint import hub  # The hub's client is slow to import.
    from draftwire_engine.lora.config import find_base, find_folder

    if not (base := find_base(model := values["model"], values["revision"])):
        return values
    names = tuple(filter(None, values["served_model_names"])) or (model,)
    # A trainer saves the template that it used, which the base may lack.
    template = find_folder(model, values["revision"]) / "chat_template.jinja"
    if hub.is_hub_id(model) and not template.exists():
        hub.download(model, template.parent, template.name)
    own_template = str(template) if template.is_file() else None
    return values | {
        "model": base.model,
        "revision": base.revision,
        "served_model_names": names,
        "chat_template": values["chat_template"] or own_template,
        "enable_lora": True,
        "lora_modules": (LoraModule(names[0], model, values["revision"]), *values["lora_modules"]),
        "max_lora_rank": max(base.rank, values["max_lora_rank"]),
    }
