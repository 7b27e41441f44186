"""Holds the baselines to their original code: python -m benchmarks.originals FOLDER.

FOLDER has a checkout of each repository, under its own name. Both sides learn three tiny tasks with
three clients, from the same weights, batches and scripted randomness. Their code is imported from
there and run, and nothing of it is kept.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.originals import fed_cprompt, fedavg, fedclip, moafcl, pfedmoap, powder
from benchmarks.originals.ours import LOGITS, Ours, Trace, projections
from benchmarks.originals.stand_ins import Bench, bench
from fedduet.core.files import write_text
from fedduet.plugins.registry import Methods

TOLERANCE, ROUNDINGS = 3e-3, 5
"""A difference passes if it is below the first, or below so many times that of rounding alone."""


class Original(NamedTuple):
    run: Callable[[Bench], None]
    repository: str
    commit: str
    subfolder: str = ""

    def code(self, folder: Path) -> Path:
        return folder.resolve() / self.repository.partition("/")[2] / self.subfolder


MOAFCL = ("bear-zd/MoAFCL", "deaaa0e")
ORIGINALS = {
    "fedweit": Original(moafcl.fedweit, *MOAFCL),
    "fedknow": Original(moafcl.fedknow, *MOAFCL),
    "fedclip": Original(fedclip.fedclip, "microsoft/PersonalizedFL", "441670e", "fedclip"),
    "fed_cprompt": Original(fed_cprompt.fed_cprompt, "grbagwe/Fed-CPrompt", "a19c98b"),
    "powder": Original(powder.powder, "piaohongming/Powder", "ae7beeb", "src"),
    "pfedmoap": Original(pfedmoap.pfedmoap, "ljaiverson/pFedMoAP", "a481de3"),
    "moafcl": Original(moafcl.moafcl, *MOAFCL),
    "fedavg:released": Original(fedavg.fedavg, "inayarhmns/Fed-Duet", "01b9e47", "cil"),
}


def differences(ours: Ours, theirs: Trace, nudged: Ours | None = None) -> dict[str, list[float]]:
    """For each of their values, how far ours is from it, or else from that of `nudged`."""
    gaps = defaultdict(list)
    for (what, place), values in theirs.items():
        own = ours.found(what, place, values)
        other = nudged.found(what, place, values) if nudged else values
        gap = ours.scaled(what, place, own) - ours.scaled(what, place, other)
        gaps[what].append(float(gap.norm()))
    return gaps


def sample(ours: Ours, theirs: Trace, limits: dict[str, float]) -> list[dict[str, Any]]:
    """For a test: a few projections of their last value of each kind."""
    last = {what: place for what, place in sorted(theirs)}
    return [
        {
            "what": what,
            "place": list(map(int, place)),
            "names": " ".join(theirs[what, place]),
            "projections": projections(ours.scaled(what, place, theirs[what, place])),
            "limit": round(limits[what], 4),
        }
        for what, place in last.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", choices=ORIGINALS, default=list(ORIGINALS))
    parser.add_argument("--save", type=Path, metavar="FILE", help="write their values for a test")
    options, samples, agree = parser.parse_args(), {}, True
    for original in map(ORIGINALS.__getitem__, options.methods):
        if not (code := original.code(options.folder)).is_dir():
            sys.exit(f"There is no {code}. Check out {original.repository} at {original.commit}.")
    torch.set_num_threads(1)
    print("| Method | Value | Times compared | Largest difference | Rounding alone |")
    print("|---|---|--:|--:|--:|")
    for row in options.methods:
        method, original = row.partition(":")[0], ORIGINALS[row]
        ours = Ours(method)
        with bench(ours, original.code(options.folder)) as run:
            original.run(run)
        gaps, label = differences(ours, run.trace), Methods().label(row)
        rounding = differences(ours, run.trace, Ours(method, nudged=True))
        limits = {what: max(TOLERANCE, ROUNDINGS * max(rounding[what])) for what in gaps}
        for what, found in gaps.items():
            cells = label, what, str(len(found)), f"{max(found):.0e}", f"{max(rounding[what]):.0e}"
            print(f"| {' | '.join(cells)} |", flush=True)
            agree, label = agree and all(gap <= limits[what] for gap in found), ""
        agree, samples[method] = agree and LOGITS in gaps, sample(ours, run.trace, limits)
    if not agree:
        sys.exit("A difference is above what rounding explains, or an original was never tested.")
    if options.save:
        write_text(options.save, json.dumps(samples, indent=1) + "\n")


if __name__ == "__main__":
    main()
