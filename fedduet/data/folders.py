"""Reading a tree of folders, whose levels are splits, domains, clients and classes."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.data.rows import SPLITS, DataOptions, Listing, Row, folded, option, split_in, tidy

NOT_IMAGES = (
    ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae", ".db", ".ini", ".yaml", ".yml",
    ".html", ".pdf",
)  # fmt: skip
LISTS = (".txt", ".csv", ".tsv", ".json")
CLUTTER = r"(\.|__MACOSX|@eaDir).*|.*[:\uf03a]Zone\.Identifier"
DOCUMENTS = r"(?i)(licen[cs]e|copying|readme|notice|citation|authors|changelog)([-_.].*)?"
UNLABELLED = r"(?i).*(pred|unlabel).*"


def read(root: Path, options: DataOptions) -> Listing:
    tree = _Tree(root)
    top = tree.unwrapped(root)
    levels = options.folders.split("/") if options.folders else tree.levels(top)
    if not options.folders and "split" not in levels:
        tree.refuse_split_lists(top)
    return Listing(list(tree.rows(top, levels, {})), tree.passed_over, tree.notes)


class _Tree:
    def __init__(self, root: Path) -> None:
        self.root, self.visible = root, cache(self._visible)
        self.passed_over: list[Path] = []
        self.notes: list[str] = []

    def levels(self, top: Path) -> list[str]:
        """Without class folders inside, `train` is a class like `bus`."""
        levels, folders = [], self.folders(top)
        splits = [f for f in folders if split_in(f.name) and self.folders(self.unwrapped(f))]
        exact = any(folded(folder.name) in SPLITS for folder in splits)
        named = {split_in(folder.name) for folder in folders}
        all_splits = all(split_in(f.name) or re.fullmatch(UNLABELLED, f.name) for f in folders)
        inner = {folded(path.name) for folder in folders for path in self.folders(folder)}
        splits_inside = bool(inner) and inner <= set(SPLITS) and not all_splits
        if not splits_inside and (exact or (splits and all_splits and "train" in named)):
            levels, folders = ["split"], self.folders(self.unwrapped(splits[0]))
        inside = [self.folders(self.innermost(folder)) for folder in folders]
        names = Counter(folded(folder.name) for below in inside for folder in below)
        if names and all(name in SPLITS for name in names) and not levels:
            deeper = any(self.folders(folder) for below in inside for folder in below)
            if not deeper:
                return ["class", "split"]
            raise self._ambiguous(folders[0], "domain/split/class", "class/split")
        if sum(count > 1 for count in names.values()) > 1 and all(inside):
            as_domains, as_classes = ("/".join([*levels, end]) for end in ("domain/class", "class"))
            raise self._ambiguous(folders[0], as_domains, as_classes)
        return [*levels, "class"]

    def rows(self, folder: Path, levels: list[str], found: dict[str, str]) -> Iterator[Row]:
        if not levels:
            facts = (found.get(name, "") for name in ("class", "split", "domain", "client"))
            label, split, domain, client = facts
            yield from (Row(f, str(f), label, split, domain, client) for f in self.files(folder))
            return
        level, *below = levels
        for inner in self.visible(folder):
            if not inner.is_dir():
                raise UserError(f"{inner} is in no {level} folder. Move it into one, or away.")
            if level != "split":
                wrapped = bool(below) and bool(self.folders(self.innermost(inner)))
                content = self.innermost(inner) if wrapped else inner
                yield from self.rows(content, below, found | {level: tidy(inner.name)})
                continue
            split, named = split_in(inner.name) or "", inner
            inner = self.unwrapped(named) if below else named
            unlabelled = "class" in below and not self.folders(self.innermost(inner))
            if unlabelled and split != "train" and (split or re.fullmatch(UNLABELLED, named.name)):
                self.passed_over.append(named)
                self.notes.append(f"{named} has no labels, so it is passed over.")
            elif split:
                yield from self.rows(inner, below, found | {level: split})
            else:
                raise UserError(f"{inner} lies beside a split, but is no split. Move it.")

    def refuse_split_lists(self, top: Path) -> None:
        """Holding out a fifth would test on images that the dataset lists for training."""
        lists = [
            path
            for path in self.passed_over
            if top.is_relative_to(path.parent)
            and path.suffix.lower() in LISTS
            and not path.name.startswith(".")
            and (split_in(path.stem) or "split" in path.stem.lower())
        ]
        if lists:
            first = next((path for path in lists if split_in(path.stem) == "train"), lists[0])
            raise UserError(
                f"{self.root} has class folders, and beside them {', '.join(p.name for p in lists)}"
                f". To go by a list, name it in `datasets`, as in {first}. To hold out a fifth of "
                f"each class instead, set {option(self.root, 'folders', 'class')}."
            )

    def unwrapped(self, folder: Path) -> Path:
        """Unzipping often leaves one more folder around the data."""
        while len(inner := self.visible(folder)) == 1 and self.folders(folder):
            only_split = split_in(inner[0].name) not in (None, split_in(folder.name))
            if only_split or not self.folders(inner[0]):
                break
            folder = inner[0]
        return folder

    def innermost(self, folder: Path) -> Path:
        """In art/images/, test/images/ and seg_pred/seg_pred/, the inner folder is no class."""
        inner = self.visible(folder)
        wrapper = len(inner) == 1 and folded(inner[0].name) in ("images", folded(folder.name))
        return inner[0] if wrapper and inner[0].is_dir() else folder

    def folders(self, folder: Path) -> list[Path]:
        return [path for path in self.visible(folder) if path.is_dir()]

    def files(self, folder: Path) -> Iterator[Path]:
        for path in self.visible(folder):
            yield from self.files(path) if path.is_dir() else [path]

    def _visible(self, folder: Path) -> list[Path]:
        """Without what operating systems, labelling tools and publishers leave beside images."""
        kept: list[Path] = []
        for path in sorted(folder.iterdir()):
            bare_document = not path.suffix and re.fullmatch(DOCUMENTS, path.name)
            document = (path.suffix.lower() in NOT_IMAGES or bare_document) and not path.is_dir()
            if document or re.fullmatch(CLUTTER, path.name):
                self.passed_over.append(path)
            else:
                kept.append(path)
        return kept

    def _ambiguous(self, example: Path, as_domains: str, as_classes: str) -> UserError:
        cure = option(self.root, "folders", as_domains)
        return UserError(
            f"{example} and the folders beside it have subfolders of the same names. If they are "
            f"domains, set {cure}; if they are classes, `folders: {as_classes}`."
        )
