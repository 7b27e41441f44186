"""Loading an open_clip model by name, refusing one that the towers cannot run, and storing it."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from open_clip.pretrained import download_pretrained_from_hf
from open_clip.transformer import ResidualAttentionBlock
from safetensors import SafetensorError

from fedduet.backbone.folder import CHECKPOINTS, checkpoint_checksum, folder_checksum
from fedduet.backbone.jobs import CONFIG, WEIGHTS, Weights
from fedduet.backbone.tags import fault, refusal
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.core.files import atomic, write_text

UNLOADABLE = (
    RuntimeError, OSError, ValueError, TypeError, LookupError, EOFError, AssertionError,
    StopIteration, SafetensorError, pickle.UnpicklingError,
)  # fmt: skip
OPENAI_SIZES = {"input_resolution", "context_length", "vocab_size"}
"""OpenAI's TorchScript files hold these numbers beside the weights."""


def build(job: Weights, results: Path, compute: Compute = AUTO) -> None:
    scheme, _, rest = job.source.partition(":")
    local, architecture = Path(rest), "" if scheme == "local-dir" else scheme
    is_file = scheme != "hf-hub" and local.suffix in CHECKPOINTS and not local.is_dir()
    if scheme not in ("local-dir", "hf-hub"):
        problem = fault(scheme, None if is_file else rest)
        if problem:
            raise UserError(f"backbone: {problem}")
    if is_file or scheme == "local-dir":
        now = checkpoint_checksum(local, architecture) if is_file else folder_checksum(local)
        if now != job.identity:
            raise UserError(f"{rest} has changed since this job was planned. Call again.")
    try:
        if scheme == "hf-hub":
            model, config = _from_hub(job.source)
        elif is_file:
            model, config = _from_file(architecture or f"local-dir:{local.parent}", local)
        elif scheme == "local-dir":
            model = open_clip.create_model(job.source, require_pretrained=True)
            config = _config_of(job.source)
        else:
            model = open_clip.create_model(scheme, rest, require_pretrained=True)
            config = _config_of(scheme)
    except UNLOADABLE as error:
        message = f"cannot load the backbone {job.source}: {error}"
        if not is_file and scheme != "local-dir":
            message += "\nWithout a network, copy the model here and set backbone=local-dir:FOLDER."
        raise UserError(message) from error
    check_architecture(job.source, model, config)
    save(job.output(results).parent, model, config, model.visual.preprocess_cfg)


def hub_file(source: str, name: str) -> Path:
    """One file of hf-hub:ID@COMMIT. A commit's files all arrive in one folder."""
    model, _, commit = source.removeprefix("hf-hub:").partition("@")
    return Path(download_pretrained_from_hf(model, name, revision=commit or None))


def _from_hub(source: str) -> tuple[Any, dict[str, Any]]:
    folder = hub_file(source, CONFIG).parent
    _check_config(source, _config_of(f"local-dir:{folder}"))  # before the large download
    weights = hub_file(source, "open_clip_pytorch_model.bin")  # or else its safetensors
    return _from_file(f"local-dir:{folder}", weights)


def _from_file(name: str, file: Path) -> tuple[Any, dict[str, Any]]:
    """`name` gives the architecture."""
    model, config = open_clip.create_model(name, load_weights=False), _config_of(name)
    if not _is_torchscript(file):
        open_clip.load_checkpoint(model, str(file))
        return model, config
    weights = torch.jit.load(file, map_location="cpu").state_dict()
    if weights.keys() & OPENAI_SIZES and not config.get("quick_gelu"):
        raise UserError(
            f"backbone: {file} is in OpenAI's format, and their weights need QuickGELU. Name an "
            f"architecture with it, as in ViT-B-16-quickgelu:{file}"
        )
    model.load_state_dict({key: value for key, value in weights.items() if key not in OPENAI_SIZES})
    return model, config


def _is_torchscript(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _config_of(name: str) -> dict[str, Any]:
    if name.startswith("local-dir:"):
        return json.loads(Path(name.removeprefix("local-dir:"), CONFIG).read_bytes())["model_cfg"]
    return open_clip.get_model_config(name)


def save(folder: Path, model: Any, config: dict[str, Any], preprocess: dict[str, Any]) -> None:
    weights = {name: value.contiguous() for name, value in model.state_dict().items()}
    with atomic(folder / WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.torch.save(weights))
    write_text(folder / CONFIG, json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))


def check_architecture(name: str, model: Any, config: dict[str, Any]) -> None:
    """What the configuration does not show is seen in the model."""
    _check_config(name, config)
    towers = model.transformer, model.visual.transformer
    if any(type(tower.resblocks[0]) is not ResidualAttentionBlock for tower in towers):
        raise UserError(
            f"the backbone {name} cannot be used: the methods need plain residual attention blocks."
        )


def _check_config(name: str, config: dict[str, Any]) -> None:
    if reason := refusal(name, config):
        raise UserError(f"the backbone {reason}")
