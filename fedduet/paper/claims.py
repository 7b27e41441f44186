"""The paper's claims, each as inequalities between cells."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedduet.paper.experiments import COSTS
from fedduet.paper.frame import Row, grouped, rows
from fedduet.paper.verdicts import Check
from fedduet.plugins.registry import FULL_TUNING

LIKENESS = 1
"""The gain in PSNR, in dB, above which an inverted picture counts as like its original."""


class Claim(NamedTuple):
    text: str
    target: str
    checks: Callable[[pd.DataFrame], Iterator[Check]]
    fallback: str | None = None
    """A cheaper target, which gives the verdict for as long as `target` has not run."""


def _gap(a: Row | None, b: Row | None) -> np.ndarray:
    """By how much `a` is better than `b` at each seed."""
    if a is None or b is None or a.missing or b.missing:
        return np.empty(0)
    return a.better * np.subtract(a.by_seed, b.by_seed)


def _columns(cells: pd.DataFrame, metrics: Sequence[str]) -> dict[str, list[Row]]:
    """The cells of these metrics, grouped by all but their arm. References are no rivals."""
    rivals = cells[cells["metric"].isin(metrics) & ~cells["reference"]]
    columns = grouped(rivals, "dataset", "partition", "tasks", "group", "step", "metric")
    return {place: rows(column) for place, column in columns.items()}


def leads(*metrics: str) -> Callable[[pd.DataFrame], Iterator[Check]]:
    """The paper's own arm beats all others in every column."""

    def checks(cells: pd.DataFrame) -> Iterator[Check]:
        for place, column in _columns(cells, metrics).items():
            ours = next((cell for cell in column if cell.papers_choice), None)
            for rival in column:
                if rival is not ours:
                    yield Check(f"{place}: against {rival.arm.label}", _gap(ours, rival).tolist())

    return checks


def beats(*pairs: tuple[str, str], slack: float = 0) -> Callable[[pd.DataFrame], Iterator[Check]]:
    """In each pair of variants, the first has the higher accuracy, or at most `slack` less."""

    def checks(cells: pd.DataFrame) -> Iterator[Check]:
        for place, column in _columns(cells, ("avg_acc", "last_acc")).items():
            arms = {cell.arm.variant: cell for cell in column}
            for a, b in pairs:
                text = f"{place}: {a} against {b}"
                if slack:
                    text += f", less {slack:g}"
                yield Check(text, (_gap(arms.get(a), arms.get(b)) + slack).tolist())

    return checks


def loses_to_skew(
    method: str, least: float | None, most: float, cells: pd.DataFrame
) -> Iterator[Check]:
    """Avg from IID to β=0.1 in the table's first setting, where the paper's figures come from."""
    first = rows(cells)[0]
    wanted = (first.dataset, first.tasks, method, "avg_acc")
    by_partition = {
        cell.partition: cell
        for cell in rows(cells)
        if (cell.dataset, cell.tasks, cell.method, cell.metric) == wanted
        and (cell.papers_choice or not cell.variant)
    }
    loss = _gap(by_partition.get("iid"), by_partition.get("beta0.1"))
    place = f"{first.dataset_label}, {first.tasks_label}"
    yield Check(f"{place}: the loss is under {most:g}", (most - loss).tolist())
    if least is not None:
        yield Check(f"{place}: the loss is over {least:g}", (loss - least).tolist())


def sends_less(rivals: Sequence[str], factor: float, cells: pd.DataFrame) -> Iterator[Check]:
    """The margin is in orders of magnitude beyond `factor`."""
    for place, column in _columns(cells, ("traffic_mb",)).items():
        ours = next((cell for cell in column if cell.papers_choice), None)
        by_row = {cell.arm.row: cell for cell in column}
        for name in rivals:
            margins, rival = [], by_row.get(name)
            if ours and rival and not ours.missing and not rival.missing:
                margins = np.log10(np.divide(rival.by_seed, ours.by_seed) / factor).tolist()
            yield Check(f"{place}: {factor:g} times less than {name}", margins)


def resists_inversion(cells: pd.DataFrame) -> Iterator[Check]:
    """At the attack's last step. An attack that fails on a single image is inconclusive."""
    gains = {
        (cell.labels["dataset"], cell.labels["across"]): cell
        for cell in rows(cells)
        if cell.key.metric == "psnr_gain" and cell.key.variant.startswith("sigma=0;")
    }
    for (dataset, batch), cell in gains.items():
        if batch == "Batch of 1":
            continue
        text = f"{dataset}, {batch}, where the control's gain is over {LIKENESS}"
        control = gains[dataset, "Batch of 1"]
        if control.missing:
            yield Check(text)
        elif control.value > LIKENESS:
            yield Check(text, [LIKENESS - gain for gain in cell.by_seed])
        else:
            yield Check(text, control_failed=True)


def _ablation(*pairs: tuple[str, str]) -> Callable[[pd.DataFrame], Iterator[Check]]:
    return beats(*((f"ablation={a}", f"ablation={b}") for a, b in pairs))


ACCURACY, RECALL = ("avg_acc", "last_acc"), ("i2t_r1", "t2i_r1", "recall_mean")
CLAIMS = (
    Claim("Fed-Duet leads every column of Table 1.", "table1", leads(*ACCURACY)),
    Claim(
        "Fed-Duet loses about 2 points from IID to β=0.1 (taken as under 3).",
        "table1",
        partial(loses_to_skew, "fedduet", None, 3),
    ),
    Claim(
        "pFedMoAP loses about 24 points from IID to β=0.1 (taken as 12 to 36).",
        "table1",
        partial(loses_to_skew, "pfedmoap", 12, 36),
    ),
    Claim("Fed-Duet leads when domains shift.", "table2", leads(*ACCURACY)),
    Claim("Fed-Duet has the best R@1 and mean recall in Table 3.", "table3", leads(*RECALL)),
    Claim("Fed-Duet has the best alignment in Table 4.", "table4", leads("alignment")),
    Claim(
        "Noise on the summaries costs under 0.3 points.",
        "table5",
        beats(*((f"sigma={s}", "sigma=0") for s in ("0.1", "1", "10")), slack=0.3),
    ),
    Claim(
        f"A summary cannot be inverted, even without noise (taken as a gain under {LIKENESS} dB).",
        "table5",
        resists_inversion,
        "table5_pictures",
    ),
    Claim("The parametric pathway helps.", "table6", _ablation(("base", "base_no_pe"))),
    Claim("The semantic pathway helps.", "table6", _ablation(("base", "base_no_se"))),
    Claim(
        "The cross-modal loss helps.",
        "table6",
        _ablation(("base_cross_modal", "base"), ("full", "base_stability")),
    ),
    Claim(
        "The stability loss helps.",
        "table6",
        _ablation(("base_stability", "base"), ("full", "base_cross_modal")),
    ),
    Claim("Fed-Duet leads every task-incremental column.", "table8", leads("acc")),
    Claim("Fed-Duet leads on the layer-dropped backbone.", "table9", leads(*ACCURACY)),
    Claim("Training the parametric experts first is best.", "table12", leads("avg_acc")),
    Claim("A K-means pool is best.", "table14", leads("avg_acc")),
    Claim("The gate beats random dispatch.", "table15", leads("avg_acc")),
    Claim("Fed-Duet has the best R@1 and mean recall in Table 17.", "table17", leads(*RECALL)),
    Claim("Fed-Duet has the best alignment in Table 18.", "table18", leads("alignment")),
    Claim(
        "Fed-Duet has the best stability and plasticity.",
        "figure3",
        leads("stability", "plasticity"),
    ),
    Claim(
        "Fed-Duet's traffic is orders of magnitude below full tuning's (taken as 100 times less).",
        "figure3",
        partial(sends_less, FULL_TUNING, 100),
        COSTS,
    ),
    Claim(
        "Fed-Duet's traffic is about an order of magnitude below MoAFCL's (taken as 5 times less).",
        "figure3",
        partial(sends_less, ("moafcl",), 5),
        COSTS,
    ),
    Claim("Fed-Duet needs the least memory.", "figure3", leads("memory_mib"), COSTS),
    Claim("Fed-Duet leads after every task with 20 clients.", "figure4", leads("step_acc")),
)
