"""Checking a backbone before it is downloaded. Planning runs this module as a program."""

import sys
from typing import Any

import open_clip

from fedduet.core.errors import unknown


def refusal(name: str, config: dict[str, Any]) -> str | None:
    """Adapters and prompts attach to CLIP's own layout, and would silently miscompute another."""
    vision, text = config["vision_cfg"], config["text_cfg"]
    is_vit = not vision.get("timm_model_name") and isinstance(vision.get("layers", 12), int)
    if (
        not is_vit
        or config.get("custom_text")
        or "multimodal_cfg" in config
        or text.get("hf_model_name")
    ):
        lack = "open_clip's own ViT image tower and CLIP text tower"
    elif vision.get("pool_type", "tok") != "tok" or vision.get("attentional_pool"):
        lack = "an image tower that is read at its class token"
    elif text.get("pool_type", "argmax") != "argmax" or text.get("no_causal_mask"):
        lack = "a causal text tower that is read at its end token"
    elif any("token" in key and value for key, value in text.items()):
        lack = "CLIP's own tokenizer"
    else:
        return None
    return f"{name} cannot be used: the methods need {lack}."


def fault(name: str, tag: str | None = None) -> str | None:
    if name not in open_clip.list_models():
        vits = [model for model in open_clip.list_models() if model.startswith("ViT-")]
        return unknown("open_clip model", name, vits)
    if reason := refusal(name, open_clip.get_model_config(name)):
        return reason
    if tag is None:  # the weights are in a file
        return None
    if tag not in (tags := open_clip.list_pretrained_tags_by_model(name)):
        return unknown(f"tag of {name}", tag, tags)
    trained_with = open_clip.get_pretrained_cfg(name, tag).get("quick_gelu", False)
    if trained_with != open_clip.get_model_config(name).get("quick_gelu", False):
        right = f"{name}-quickgelu" if trained_with else name.removesuffix("-quickgelu")
        return f"{name} has the wrong activation for the {tag} weights. Use {right}:{tag}"
    return None


if __name__ == "__main__":
    sys.exit(fault(*sys.argv[1:]))
