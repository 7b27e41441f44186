"""Versions of the code, from git or from results/sources, and the place where they run."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from fedduet.check import stand_ins
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.plugins.own_methods import name_of, place_of
from fedduet.plugins.registry import Methods

PRESET = {
    "backbone": "hf-hub:tiny@" + "0" * 40,  # for planning; the runs make a tiny model in its place
    "datasets": ["./classes"],
    "archives": "archives",
    "verify": False,
    "clients": 2,
    "rounds": 2,
    "optimisers": "original",
}
ROUNDING = 1e-4
"""The largest difference that counts as rounding, as a share of an array's largest value."""

Cases = dict[str, dict[str, Any]]


class Version(NamedTuple):
    name: str
    root: Path
    """The folder that holds its `fedduet`."""
    own_methods: list[Path]


class Described(NamedTuple):
    version: Version
    identities: dict[str, str]
    cases: dict[str, Cases]


def git(*arguments: str, cwd: Path = ROOT) -> bytes:
    """Empty if there is no git, repository or such revision."""
    if not shutil.which("git"):
        return b""
    done = subprocess.run(["git", *arguments], cwd=cwd, capture_output=True, check=False)
    return b"" if done.returncode else done.stdout


class Bench:
    """A temporary folder with tiny inputs, in which versions are unpacked and run."""

    def __init__(self, folder: Path, methods: Methods) -> None:
        self.folder, self._methods = folder, methods
        self.now = Version("now", ROOT, list(methods.files.values()))
        (presets := folder / "workflow" / "presets").mkdir(parents=True)
        (presets / "tiny.yaml").write_text(yaml.dump(PRESET))
        stand_ins.own_data(folder)
        for write in (
            stand_ins.cifar100,
            stand_ins.tiny_imagenet,
            stand_ins.domainnet,
            stand_ins.fine_grained,
            stand_ins.imagenet_r,
            stand_ins.cub200,
        ):
            write(folder / "archives")

    def saved(self, path: Path) -> Version:
        root = self._unpack(path.read_bytes())
        methods = [root / name for name in json.loads((root / "own.json").read_bytes())]
        return self._with_data_files(Version(f"the code saved in {path}", root, methods))

    def revision(self, name: str, repository: Path = ROOT) -> Version:
        """A git revision or a folder. Without a `fedduet` in it, only the user's methods count."""
        if Path(name).expanduser().is_dir():
            root = Path(name).expanduser().absolute()
        elif content := git("archive", "--format=zip", "--end-of-options", name, cwd=repository):
            root = self._unpack(content)
        else:
            raise UserError(f"{name} is neither a folder nor a revision in {repository}.")
        places = (os.path.relpath(path, repository) for path in self.now.own_methods)
        methods = [
            root / place for place in places if ".." not in place and (root / place).exists()
        ]
        return Version(name, root if (root / "fedduet").is_dir() else ROOT, methods)

    def describe(self, version: Version, units: Iterable[str]) -> Described:
        out = self._probe(version, units=list(units))
        return Described(version, **json.loads((out / "units.json").read_bytes()))

    def differences(self, before: Described, units: Iterable[str]) -> dict[str, str | None]:
        """Each unit's first difference between that version and the present one, if it has any."""
        cases = {unit: before.cases[unit] for unit in units}
        with ThreadPoolExecutor(2) as pool:
            old, new = pool.map(lambda v: self._probe(v, cases=cases), (before.version, self.now))
        return {
            u: first_difference(np.load(old / f"{u}.npz"), np.load(new / f"{u}.npz")) for u in cases
        }

    def _probe(self, version: Version, **request: Any) -> Path:
        out = Path(tempfile.mkdtemp(dir=self.folder))
        request |= {"out": str(out), "own_methods": list(map(str, version.own_methods))}
        (out / "request.json").write_text(json.dumps(request))
        # The user's other modules, as that version has them, come before those on the path.
        paths = [version.root, *(place_of(path).parent for path in version.own_methods)]
        paths += [
            Path.cwd(),
            *(Path(p).absolute() for p in os.getenv("PYTHONPATH", "").split(os.pathsep) if p),
        ]
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "FEDDUET_DEVICE": "cpu",
            "OMP_NUM_THREADS": "1",
        }
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("probe.py"), out / "request.json"],
            cwd=self.folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise UserError(f"the tiny runs of {version.name} failed:\n{done.stderr[-2000:]}")
        return out

    def _unpack(self, content: bytes) -> Path:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.extractall(root := Path(tempfile.mkdtemp(dir=self.folder)))
        return root

    def _with_data_files(self, version: Version) -> Version:
        """They are in a run's key by their content, so both versions read the present ones."""
        present = self._methods.files
        for path in (path for path in version.own_methods if name_of(path) in present):
            for name in self._methods.declaration(name_of(path)).about.files:
                if (copy := (path.parent / name).resolve()).is_relative_to(self.folder.resolve()):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(present[name_of(path)].parent / name, copy)
        return version


def first_difference(before: Mapping[str, np.ndarray], now: Mapping[str, np.ndarray]) -> str | None:
    """What only the present code gives, such as a new cached feature, is no difference."""
    if not len(before):
        return "the earlier code has no tiny run to compare with"

    def place(key: str) -> str:
        case, _, name = key.rpartition("|")
        return name + (f" ({case})" if case else "")

    for arrays, which in ((now, "present"), (before, "earlier")):
        for key in (key for key in arrays if key.endswith("|error")):
            return f"a tiny run of the {which} code ends in an {place(key)}: {arrays[key]}"
    for key, old in before.items():
        if key not in now:
            return f"{place(key)} is gone"
        if (new := now[key]).shape != old.shape:
            return f"{place(key)} has the shape {new.shape}, not {old.shape}"
        if old.dtype.kind != "f" or not old.size:
            if not np.array_equal(old, new):
                return f"{place(key)} differs"
            continue
        rounding = max(ROUNDING, 2 * float(np.finfo(old.dtype).eps))
        bound = rounding * np.abs(old[np.isfinite(old)]).max(initial=0) + 1e-9
        if not np.allclose(old, new, rtol=0, atol=bound, equal_nan=True):
            return f"{place(key)} differs by up to {np.abs(new - old).max():.2g}"
    return None
