"""Checking NAME:TAG against open_clip's lists. Planning runs this module as a program."""

import sys

import open_clip

from fedduet.core.errors import unknown


def fault(name: str, tag: str | None = None) -> str | None:
    if name not in open_clip.list_models():
        vits = [model for model in open_clip.list_models() if model.startswith("ViT-")]
        return unknown("open_clip model", name, vits)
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
