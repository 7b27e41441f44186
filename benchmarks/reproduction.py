"""The state of each of the paper's printed values, figures and claims, from a bundle's runs."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import pandas as pd

from fedduet.paper.bundled import on_the_papers_grid
from fedduet.paper.comparison import findings
from fedduet.paper.experiments import COSTS
from fedduet.paper.frame import numbers, rows
from fedduet.paper.layout import number
from fedduet.paper.output import Output
from fedduet.paper.printed import Printed, printed, printed_values
from fedduet.paper.request import Key
from fedduet.paper.targets import READINGS, title
from fedduet.pipeline.cost.forecast import Forecast
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import PEFT

STATES = REGENERATED, EXPLAINED, PROVED, NOT_RUN = "Regenerated", "Explained", "Proved", "Not run"
WRONG_MEANS = {
    ("3", "fedduet", ""),
    ("17", "fedduet", ""),
    ("18", "fedduet", ""),
    ("15", "fedduet", "selection=random"),
}
"""By table, method and variant: means that do not follow from their cells. See docs/errata.md."""
CANNOT_BE_MATCHED = ("5b", "9a", "9b")
"""The attack of the first and the backbone of the others were never released."""
COMPARED_WITH_CODE = (*PEFT, "fedavg")
"""By `benchmarks.originals` and `benchmarks.authors`, at their usual settings."""
KINDS = {
    "Avg": "avg_",
    "Last": "last_",
    "recall": "i2t_|t2i_|recall_",
    "alignment": "alignment",
    "similarities": ".*_sim",
    "counts": "n_",
    "forgetting": "forgetting",
    "accuracy": "",
}
"""Kinds of value, by how their metrics' names start."""
MOMENT = r"(task|round|column)=[^;]*;?"
"""A variant that says where a run is measured, and changes no setting."""


def markdown(table: pd.DataFrame, texts: int = 1) -> str:
    """The first `texts` columns stand to the left, and the others to the right."""
    rule = ["---" if place < texts else "--:" for place in range(len(table.columns))]
    lines = [list(table.columns), rule, *table.astype(str).to_numpy().tolist()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _without_a_run(key: Key) -> str:
    is_wrong_mean = key.metric.endswith("_mean") and (key.table, *key[4:6]) in WRONG_MEANS
    if is_wrong_mean or key.table in CANNOT_BE_MATCHED:
        return EXPLAINED
    if key.method in COMPARED_WITH_CODE and not re.sub(MOMENT, "", key.variant):
        return PROVED
    return NOT_RUN


class States:
    def __init__(self, bundle: Path) -> None:
        request, self._results = on_the_papers_grid(bundle)
        self._measured = [(each, numbers(each, self._results)) for each in request.sections]
        self._plan, self._bundle = Plan({"preset": "paper"}, bundle, dry=True), bundle
        self.gaps: dict[Key, float] = {}
        """For each printed value that is regenerated, ours less the printed one."""
        for section, cells in self._measured:
            for cell in rows(cells) if section.comparable else ():
                theirs = printed(cell.printed_as)
                is_variant = cell.arm.row.partition(":")[2] or cell.arm.keys
                if theirs and cell.by_seed and not (is_variant or cell.table in CANNOT_BE_MATCHED):
                    self.gaps[theirs.key] = fmean(cell.by_seed) - float(theirs.text)
        self.by_table: dict[str, list[Printed]] = defaultdict(list)
        for value in (value for values in printed_values().values() for value in values):
            self.by_table[f"table{value.key.table.rstrip('ab')}"].append(value)

    def state(self, key: Key) -> str:
        return REGENERATED if key in self.gaps else _without_a_run(key)

    def counts(self, *tables: str) -> dict[str, int]:
        found = Counter(self.state(v.key) for name in tables for v in self.by_table[name])
        return {state: found[state] for state in STATES}

    def hours(self, target: str) -> str:
        """Estimated, for the runs that the bundle lacks."""
        ahead = Forecast(list(Output(self._plan, target).jobs.values()), self._bundle)
        total = sum(shared for _, shared in ahead.hours().values())
        return f"{total:.0f}" if total >= 1 else "under 1"

    def summary(self) -> str:
        counts = self.counts(*self.by_table)
        return (
            f"The paper's tables print {sum(counts.values())} values. Of those, "
            f"**{counts[REGENERATED]} are regenerated** and {counts[EXPLAINED]} are explained. "
            f"For {counts[PROVED]}, the method is proved against its source's code, but has not "
            f"run. The other {counts[NOT_RUN]} are not run.\n"
        )

    def tables(self) -> str:
        lines = []
        for name in sorted(self.by_table, key=lambda name: int(name.removeprefix("table"))):
            line = {"Target": f"`{name}.tex`", "Ours less the printed value": self._gaps(name)}
            lines.append(line | self.counts(name) | {"Estimated GPU-hours": self.hours(name)})
        total = {"Target": "all", "Ours less the printed value": ""} | self.counts(*self.by_table)
        lines.append(total | {"Estimated GPU-hours": self.hours("report")})
        return markdown(pd.DataFrame(lines).replace(0, ""), texts=2)

    def _gaps(self, table: str) -> str:
        """Their range, for each kind of value."""
        kinds = defaultdict(list)
        for value in self.by_table[table]:
            if value.key in self.gaps:
                kind = next(
                    name for name, start in KINDS.items() if re.match(start, value.key.metric)
                )
                kinds[kind].append((self.gaps[value.key], len(value.text.partition(".")[2])))
        texts = []
        for kind, gaps in kinds.items():
            ends = (number(gap, decimals, "+") for gap, decimals in (min(gaps), max(gaps)))
            shown = " to ".join(dict.fromkeys(ends)) if any(gap for gap, _ in gaps) else "equal"
            texts.append(f"{kind} {shown}")
        return "; ".join(texts)

    def figures(self) -> str:
        lines = []
        for section, _ in self._measured:
            if section.name.startswith("figure") and section.drawing:
                done = len(self._results.runs(section.paths))
                lines.append(
                    {
                        "Target": f"`{section.name}.pdf`",
                        "Runs that are measured": f"{done} of {len(section.paths)}",
                        "Estimated GPU-hours": self.hours(section.name),
                    }
                )
        return markdown(pd.DataFrame(lines))

    def costs(self) -> str:
        """Figure 3's traffic and memory, for the short runs that are measured."""
        cells = next(cells for section, cells in self._measured if section.name == COSTS)
        cells = cells[~cells["missing"]]
        values = cells.pivot(index="arm_label", columns="metric", values="value")
        values = values.loc[cells["arm_label"].unique()]
        traffic, memory = values["traffic_mb"], values["memory_mib"]
        columns = {
            "MB sent": traffic.map("{:,.1f}".format),
            "Times Fed-Duet's": (traffic / traffic["Fed-Duet"]).map("{:.3f}".format),
            "Memory in MiB": memory.map("{:,.0f}".format),
        }
        return markdown(pd.DataFrame(columns).reset_index(names="Method"))

    def claims(self) -> str:
        lines = [
            {
                "Claim": found.claim.text,
                "Evidence": title(found.claim.target),
                "Verdict": found.verdict,
            }
            for found in findings(self._measured)
            if found.reading == READINGS[0]
        ]
        return markdown(pd.DataFrame(lines), texts=3)
