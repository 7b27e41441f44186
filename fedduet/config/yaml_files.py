"""Reading YAML as people mean it, and layering files and command-line values."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from fedduet.core.errors import UserError

TAG = "tag:yaml.org,2002:"
PLAIN = {f"{TAG}int": r"[-+]?(0|[1-9][0-9]*)", f"{TAG}bool": r"(?i)true|false"}
"""YAML also reads 042 as 34, 1:30 as 90 and `no` as false. Those stay text, for the key to read."""


class TextLoader(yaml.BaseLoader):
    """Reads every value as text, as Snakemake reads --config. A key written twice is an error."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _check_keys(node)
        return super().construct_mapping(node, deep)


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        surprising = tag in PLAIN and not re.fullmatch(PLAIN[tag], value)
        return f"{TAG}str" if surprising or tag == f"{TAG}timestamp" else tag

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Keys stay text, since they may be labels such as 007, 1.10 or null."""
        _check_keys(node)
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{TAG}merge":
                key.tag = f"{TAG}str"
        return super().construct_mapping(node, deep)


def _check_keys(node: yaml.MappingNode) -> None:
    """PyYAML would take the later of two values without a word."""
    lines: dict[str, int] = {}
    for key, _ in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines and name != "<<":
            raise yaml.YAMLError(
                f"the key {name} is written twice, in lines {lines[name]} and {line}."
            )
        lines[name] = line


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.expanduser().read_bytes(), _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return content


def layered(files: Iterable[Path], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As Snakemake layers a configuration: each file on the one before, and `overrides` on top."""
    config: dict[str, Any] = {}
    for layer in (*map(read_yaml, files), dict(overrides)):
        config = merged(config, layer)
    return config


def merged(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: merged(below.get(key), value) for key, value in above.items()}
    return above
