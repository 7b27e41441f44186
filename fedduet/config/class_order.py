"""Reading the `class_order` key: a seed, a list of class numbers, or a file that holds one."""

import re
from pathlib import Path
from typing import Any

import yaml

from fedduet.core.files import user_path


def read_class_order(value: Any) -> int | tuple[int, ...] | None:
    if value is None or (isinstance(value, int) and not isinstance(value, bool)):
        return value
    if isinstance(value, str | Path) and not re.fullmatch(r"[-\d\s,]*", str(value)):
        return _numbers(_in_file(user_path(value)))
    numbers = _numbers(value)
    return numbers[0] if isinstance(value, str) and len(numbers) == 1 else numbers


def _in_file(path: Path) -> Any:
    """Numbers apart by commas, semicolons or white space; or JSON or YAML, as papers ship it."""
    try:
        text = path.read_text("utf-8-sig")
        content = text if re.fullmatch(r'[\d\s,;"]*', text) else yaml.load(text, yaml.BaseLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"it is no seed, list or readable UTF-8 file ({error})") from None
    if isinstance(content, dict):
        named = [key for key in ("class_order", "order") if key in content]
        if len(named) != 1:
            raise ValueError("the file should hold a list, or one entry `class_order` or `order`")
        content = content[named[0]]
    if isinstance(content, list) and content and all(isinstance(item, list) for item in content):
        if len(content) > 1:
            raise ValueError(
                f"the file holds {len(content)} orders. Give one of them, or list them all under "
                "an experiment's `class_orders`"
            )
        return content[0]
    return content


def _numbers(value: Any) -> tuple[int, ...]:
    listed = value if isinstance(value, list | tuple) else re.findall(r'[^\s,;"]+', str(value))
    if wrong := [item for item in listed if not re.fullmatch("[0-9]+", str(item))]:
        raise ValueError(f"{wrong[0]!r} is not a number from 0 up")
    if not listed:
        raise ValueError("it lists no class")
    return tuple(map(int, listed))
