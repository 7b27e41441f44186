"""Loading an open_clip model by name, refusing one that the towers cannot run, and storing it."""

import json
import pickle
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from safetensors import SafetensorError

from fedduet.backbone.folder import CHECKPOINTS, checkpoint_checksum, folder_checksum
from fedduet.backbone.jobs import CONFIG, WEIGHTS, Weights
from fedduet.backbone.tags import fault
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.core.files import atomic, write_text

UNLOADABLE = (
    RuntimeError, OSError, ValueError, TypeError, LookupError, EOFError, AssertionError,
    StopIteration, SafetensorError, pickle.UnpicklingError,
)  # fmt: skip


def build(job: Weights, results: Path, compute: Compute = AUTO) -> None:
    scheme, _, rest = job.source.partition(":")
    local, architecture = Path(rest), "" if scheme == "local-dir" else scheme
    is_file = scheme != "hf-hub" and local.suffix in CHECKPOINTS and not local.is_dir()
    name, tag = (job.source, None) if scheme in ("local-dir", "hf-hub") else (scheme, rest)
    if tag is not None and (problem := fault(name, None if is_file else tag)):
        raise UserError(f"backbone: {problem}")
    if is_file or scheme == "local-dir":
        now = checkpoint_checksum(local, architecture) if is_file else folder_checksum(local)
        if now != job.identity:
            raise UserError(f"{rest} has changed since this job was planned. Call again.")
    try:
        if scheme == "local-dir":
            folder = local.parent if is_file else local
            config = json.loads((folder / CONFIG).read_bytes())["model_cfg"]
            model = (
                _from_file(local)
                if is_file
                else open_clip.create_model(name, require_pretrained=True)
            )
        else:
            model = open_clip.create_model(name, tag, require_pretrained=True)
            config = open_clip.get_model_config(name)
    except UNLOADABLE as error:
        cure = "\nWithout a network, copy the model here and set backbone=local-dir:FOLDER."
        remote = not is_file and scheme != "local-dir"
        raise UserError(
            f"cannot load the backbone {job.source}: {error}" + cure * remote
        ) from error
    check_architecture(job.source, model, config)
    save(job.output(results).parent, model, config, model.visual.preprocess_cfg)


def _from_file(file: Path) -> Any:
    model = open_clip.create_model(f"local-dir:{file.parent}", load_weights=False)
    open_clip.load_checkpoint(model, str(file))
    return model


def save(folder: Path, model: Any, config: dict[str, Any], preprocess: dict[str, Any]) -> None:
    weights = {name: value.contiguous() for name, value in model.state_dict().items()}
    with atomic(folder / WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.torch.save(weights))
    write_text(folder / CONFIG, json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))


def check_architecture(name: str, model: Any, config: dict[str, Any]) -> None:
    """Adapters and prompts attach to CLIP's own layout, and would silently miscompute another."""
    visual = getattr(model, "visual", None)
    if type(model) is not open_clip.CLIP or type(visual) is not VisionTransformer:
        lack = "open_clip's own ViT image tower and CLIP text tower"
    elif model.visual.pool_type != "tok" or model.visual.attn_pool is not None:
        lack = "an image tower that is read at its class token"
    elif model.text_pool_type != "argmax" or model.attn_mask is None:
        lack = "a causal text tower that is read at its end token"
    elif any("token" in key and value for key, value in config["text_cfg"].items()):
        lack = "CLIP's own tokenizer"
    elif any(
        type(tower.resblocks[0]) is not ResidualAttentionBlock
        for tower in (model.transformer, model.visual.transformer)
    ):
        lack = "plain residual attention blocks"
    else:
        return
    raise UserError(f"the backbone {name} cannot be used: the methods need {lack}.")
