"""From an own dataset's labels to the words that go into CLIP's prompts."""

import csv
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.core.files import user_path
from fedduet.data.rows import DataOptions, Row, folded, option, read_text, tidy

SYNSET = r"n\d{8}"
CODE = r"(?i)(class|label|category|cls|id|[a-z])?[-_ ]?\d+(\.0)?"


def named(rows: list[Row], path: Path, options: DataOptions) -> list[Row]:
    """The rows, each with its class's name as its label."""
    labels = list(dict.fromkeys(row.label for row in rows))
    if (given := options.class_names) == "as_written":
        names = {label: label for label in labels}
    elif given is not None:
        table = _read_table(user_path(given)) if isinstance(given, Path) else given
        names = {
            label: tidy(table.get(label, table.get(_number(label), label))) for label in labels
        }
    else:
        names = _resolved(labels, rows)
    coded = [label for label in labels if _is_code(names[label])]
    unresolved = any(re.fullmatch(SYNSET, names[label]) for label in coded)
    if coded and given not in (None, "as_written"):
        where = given if isinstance(given, Path) else "class_names"
        raise UserError(f"{where} gives no name for the label {coded[0]!r} of {path}.")
    if coded and given is None and (unresolved or len(coded) == len(labels)):
        raise UserError(
            f"{path}: labels such as {coded[0]!r} are codes, and CLIP needs each class's name. Set "
            f"{option(path, 'class_names', 'FILE')} with a label and its name on each line, or "
            "`class_names: as_written` if they are the names."
        )
    rows = [row._replace(label=names[row.label]) for row in rows]
    _refuse_case_twins(rows, path)
    return rows


def _is_code(name: str) -> bool:
    return bool(re.fullmatch(CODE, name))


def _number(label: str) -> str:
    """007, 7.0 and 7 are one label."""
    return str(int(float(label))) if re.fullmatch(r"\d+(\.0)?", label) else label


def _resolved(labels: list[str], rows: list[Row]) -> dict[str, str]:
    """Numbers stand for the folders that their images lie in, and WordNet ids for their words."""
    names = {label: label for label in labels}
    pairs = {(row.label, tidy(row.path.parent.name)) for row in rows}
    if all(map(_is_code, labels)) and len(pairs) == len(labels) == len({b for _, b in pairs}):
        names = {label: label if re.fullmatch(SYNSET, label) else folder for label, folder in pairs}
    ids = {label: name for label, name in names.items() if re.fullmatch(SYNSET, name)}
    lemmas = {label: _wordnet()[name] for label, name in ids.items() if name in _wordnet()}
    first = Counter(folded(words[0]) for words in lemmas.values())
    for label, words in lemmas.items():
        is_shared = first[folded(words[0])] > 1  # a second synonym then tells the classes apart
        names[label] = ", ".join(words[:2]) if is_shared else words[0]
    alike = Counter(folded(names[label]) for label in lemmas)
    return names | {label: ids[label] for label in lemmas if alike[folded(names[label])] > 1}


@cache
def _wordnet() -> dict[str, list[str]]:
    """ImageNet's ids, from the list that timm ships. open_clip depends on it."""
    path = distribution("timm").locate_file("timm/data/_info/imagenet_synset_to_lemma.txt")
    lines = (line.split("\t") for line in read_text(Path(str(path))).splitlines())
    bird_and_machine = {"n02012849": ["crane bird"], "n03126707": ["construction crane"]}
    return {synset: words.split(", ") for synset, words in lines} | bird_and_machine


def _read_table(path: Path) -> Mapping[str, str]:
    """JSON; lines of a label and its name; or lines of names, which then stand for 0, 1, ..."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            content = json.loads(text)
            pairs = content.items() if isinstance(content, dict) else enumerate(content)
            return {_number(str(label)): str(name) for label, name in pairs}
        except (ValueError, TypeError) as error:
            raise UserError(f"cannot read {path} as JSON of names by label: {error}") from None
    lines = [
        line.strip() for line in text.splitlines() if line.strip(" \t,;") and line[:4] != "sep="
    ]
    found = (re.match(r'\s*("[^"]*"|[^\t,;|]+?)\s*([\t,;|])|\S+( )', line) for line in lines)
    marks = Counter(match[2] or match[3] for match in found if match)
    coded = sum(_is_code(re.split(r"[\s,;|]", line.replace('"', ""))[0]) for line in lines)
    if not coded and not set(marks) - {" "}:
        return {str(number): name.strip('"') for number, name in enumerate(lines)}
    table: dict[str, str] = {}
    for line in lines:
        if spaced := re.fullmatch(r"(\S*\d) +([^\s,;|].*)", line):  # as ImageNet's own list has it
            cells = [spaced[1], spaced[2].partition(",")[0]]
        else:
            mark = max(set(marks) - {" "} or {","}, key=marks.__getitem__)
            cells = [
                c for c in next(csv.reader([line], delimiter=mark, skipinitialspace=True)) if c
            ]
        if len(cells) > 1 and _is_code(tidy(cells[1])) and not _is_code(tidy(cells[0])):
            cells = [cells[1], cells[0]]
        if len(cells) > 1 and table.setdefault(_number(tidy(cells[0])), cells[1]) != cells[1]:
            raise UserError(f"{path} gives the label {cells[0]!r} two names.")
    return table


def _refuse_case_twins(rows: list[Row], path: Path) -> None:
    """A single stray spelling is a slip. Two that each name several images may be two classes."""
    spellings: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (label, *group), count in Counter((r.label, r.split, r.domain) for r in rows).items():
        if count > 1:
            spellings[folded(label), *group].append(label)
    if twins := next((labels for labels in spellings.values() if labels[1:]), None):
        example = option(path, "class_names", f"{{{twins[0]}: NAME}}")
        raise UserError(
            f"{path}: the labels {twins[0]!r} and {twins[1]!r} differ only in case, which CLIP "
            f"ignores. Set {example} to tell them apart, or to make them one."
        )
