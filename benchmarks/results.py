"""Writes the results in the README and the manual from measured/: python -m benchmarks.results."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from pydantic import BaseModel

from fedduet.backbone.jobs import Pruned, Student
from fedduet.core.files import atomic, write_text
from fedduet.core.source_code import ROOT, digest
from fedduet.data.source import source
from fedduet.federation.record import Record
from fedduet.paper.figures.style import LOOKS
from fedduet.paper.measures import METRICS, Stored
from fedduet.paper.printed import printed
from fedduet.paper.request import Key
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import Methods
from fedduet.runs.bundle import RUNS
from fedduet.runs.jobs import Run

PICTURE = ROOT / "docs" / "results.png"
BY_ROUND = {"i2t_r1": "20", "alignment": "19", "positive_sim": "19", "negative_sim": "19"}
"""Metrics, with the tables that print them."""
ROUND_CAPTION = (
    "After each round of the first task at IID, T=5, with the values that Tables 19 and 20 print "
    "in brackets. R@1 is from image to text.\n"
)
STOPPED_CAPTION = "Accuracy after each of the first tasks, with the runs that stopped there.\n"
TRAFFIC_AT = "IID, T=10"
row_label = Methods().label
REFERENCES = ("zeroshot", "fed_ridge", "fed_moments")


def read_runs(bundle: Path) -> pd.DataFrame:
    """A row for each run: the paper's backbone first, and then the largest training sets."""
    paper = Plan({"preset": "paper"})
    known = {
        "": paper,
        "own optimiser": Plan({"preset": "paper", "optimisers": "original"}),
        "`quick` settings": Plan({"preset": "quick"}),
    }
    rows = []
    for path in sorted(bundle.glob(RUNS)):
        record = Record.read(path)
        run = Run.from_record(record.run)
        variant = run.row.split(";")[0]
        row = f"{run.method}:{variant}" if variant in ("released", "linear") else run.method
        from_each = {name: changes(run, plan.settings(row)) for name, plan in known.items()}
        nearest = min(from_each, key=lambda name: len(from_each[name]))
        changed = from_each[nearest]
        remarks = conditions(run)
        if nearest:
            remarks.append(nearest)
        if epsilon := changed.pop("epsilon", None):
            remarks.append(f"ε={epsilon:g}")
            changed.pop("repeatable_noise", None)  # it picks the draw, as a seed does
        remarks += [f"`{name}: {yaml_text(value)}`" for name, value in changed.items()]
        data, split = record.data, run.partition
        scheme = "IID" if split.scheme == "iid" else split.scheme.replace("beta", "β=")
        backbone, scored = (
            record.run["weights"].get("whole", record.run["weights"])["source"],
            "validation" if run.data.validation else "test",
        )
        images = f"{data['n_train']:,} training and {data['n_test']:,} {scored} images"
        rows.append(
            {
                "study": f"{backbone}, {data['label']}, {images}",
                "backbone": backbone,
                "as printed": backbone == paper.config.backbone,
                "trial": bool(changed or conditions(run)),
                "images": data["n_train"],
                "row": row,
                "Method": ", ".join([row_label(row), *remarks]),
                "setting": f"{scheme}, T={split.tasks}",
                "place": (split.scheme != "iid", -float(split.scheme[4:] or 0), split.tasks),
                "whole": not run.stop_after_task,
                "by round": "inspected" in run.traits,
                "steps": run.steps,
                "stored": Stored(path),
            }
        )
    return pd.DataFrame(rows).sort_values(
        ["as printed", "images", "place"], ascending=[False, False, True], kind="stable"
    )


def conditions(run: Run) -> list[str]:
    """How a run differs from its study, other than by its settings."""
    if run.protocol == "authors":
        remarks = ["the authors' protocol"]
    else:
        remarks = [f'"{text}"' for text in run.template]
    if isinstance(run.weights, Pruned):
        remarks.append("pruned as the paper describes")
    if isinstance(run.weights, Student):
        remarks.append(f"a student of {run.weights.steps:,} steps")
    return remarks


def changes(run: Run, usual: BaseModel) -> dict[str, Any]:
    values = usual.model_dump(mode="json")
    return {name: value for name, value in run.settings.items() if value != values[name]}


def yaml_text(value: Any) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, list) else str(value).removesuffix(".0")


def accuracy(runs: pd.DataFrame) -> str:
    """Avg / Last, as means over the seeds."""
    values = [
        [METRICS[m].read(run, None) for m in ("avg_acc", "last_acc")] for run in runs["stored"]
    ]
    return "{:.2f} / {:.2f}".format(*pd.DataFrame(values).mean())


def accuracy_table(runs: pd.DataFrame) -> str:
    """Accuracy, the traffic at IID and T=10, and on the paper's backbone what the paper prints."""
    groups = list(runs.groupby(["Method", "setting"], sort=False))
    cells = [(label, setting, accuracy(group)) for (label, setting), group in groups]
    for (label, setting), group in groups:
        if setting == TRAFFIC_AT:
            megabytes = METRICS["traffic_mb"].read(group["stored"].iloc[0], None)
            cells.append((label, f"MB sent at {setting}", f"{megabytes:,.0f}"))
    for setting, group in runs[runs["as printed"]].groupby("setting", sort=False):
        run = group["stored"].iloc[0].job
        for method in dict.fromkeys([*(stored.job.method for stored in runs["stored"]), "fedduet"]):
            place = "1", run.data.name, run.partition.scheme, str(run.partition.tasks), method, ""
            found = [
                value.text for m in ("avg_acc", "last_acc") if (value := printed(Key(*place, m)))
            ]
            if found:
                cells.append((f"*{row_label(method)}, as printed*", setting, " / ".join(found)))
    long = pd.DataFrame(cells, columns=["Method", "setting", "text"])
    table = long.pivot(index="Method", columns="setting", values="text")
    rows = sorted(table.index, key=lambda label: (label.startswith("*"), label))
    return markdown(table.loc[rows, list(long["setting"].unique())].fillna("").reset_index())


def first_tasks_table(runs: pd.DataFrame, steps: int) -> str:
    """Runs that stopped early, beside the same tasks of the whole ones."""
    rows = []
    for label, group in runs[runs["whole"].eq(False) | ~runs["trial"]].groupby("Method"):
        first = pd.DataFrame([run.accuracy.steps[:steps] for run in group["stored"]]).mean()
        rows.append({"Method": label} | {f"Task {i + 1}": f"{v:.2f}" for i, v in enumerate(first)})
    return markdown(pd.DataFrame(rows))


def rounds_done(run: Stored) -> int:
    return run.job.stop_after_round or run.job.settings["rounds"]


def round_table(runs: pd.DataFrame) -> str:
    """Tables 19 and 20, from each method's longest run."""
    rows = []
    for label, group in runs.groupby("Method"):
        stored = max(group["stored"], key=rounds_done)
        run = stored.job
        for round_ in range(rounds_done(stored)):
            row = {"Method": label, "Round": str(round_ + 1)}
            for name, table in BY_ROUND.items():
                place = table, run.data.name, "iid", "5", "fedduet", f"task=0;round={round_ + 1}"
                theirs, metric = printed(Key(*place, name)), METRICS[name]
                ours = f"{metric.read(stored, f'round/{round_}'):.{metric.decimals}f}"
                row[metric.label] = ours + (f" ({theirs.text})" if theirs else "")
            rows.append(row)
    return markdown(pd.DataFrame(rows))


def markdown(table: pd.DataFrame) -> str:
    rule = ["---", *["--:"] * (len(table.columns) - 1)]
    rows = [list(table.columns), rule, *table.to_numpy().tolist()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def computed_on(run: Stored) -> str:
    used = run.record.environment
    devices = re.sub(r", \d+ threads", "", used["device"]).split(" then ")
    return f"{' then '.join(dict.fromkeys(devices))}, {used['precision']}"


def hardware(runs: pd.DataFrame) -> str:
    """The most common device and precision, and then the rows that had another."""
    kinds = runs["stored"].map(computed_on)
    usual, *others = kinds.value_counts().index
    rows = (sorted(set(runs["Method"][kinds == kind])) for kind in others)
    apart = (f"On {kind}: {'; '.join(names)}" for kind, names in zip(others, rows, strict=True))
    return ". ".join([usual, *apart])


def provenance(runs: pd.DataFrame) -> str:
    stored = list(runs["stored"])
    seeds = " and ".join(map(str, sorted({run.job.partition.seed for run in stored})))
    size = source(stored[0].job.data.name).size
    whole = runs["images"].iloc[0] == size.train
    scale = "the paper's size" if whole else f"**not the paper's size**, which is {size.train:,}"
    return f"{runs['study'].iloc[0]}: {scale}. Seed {seeds}; {hardware(runs)}."


def is_brief(study: pd.DataFrame) -> bool:
    """Whether it is the three references in one setting, and so needs one line."""
    return sorted(study["Method"]) == sorted(map(row_label, REFERENCES))


def sections(runs: pd.DataFrame) -> Iterator[str]:
    for _, study in runs.groupby("study", sort=False):
        if not is_brief(study):
            whole, cut = study[study["whole"]], study[~study["whole"]]
            tables = [accuracy_table(whole)] if len(whole) else []
            by_round, stopped = cut[cut["by round"]], cut[~cut["by round"]]
            if len(by_round):
                tables += [ROUND_CAPTION, round_table(by_round)]
            if len(stopped):
                alike = study[study["setting"] == stopped["setting"].iloc[0]]
                tables += [STOPPED_CAPTION, first_tasks_table(alike, stopped["steps"].min())]
            yield "\n".join([provenance(study) + "\n", *tables])


def brief_table(runs: pd.DataFrame) -> str:
    lines = [
        {"Study": f"{name}; {study['setting'].iloc[0]}"}
        | {row_label(row): accuracy(study[study["row"] == row]) for row in REFERENCES}
        for name, study in runs.groupby("study", sort=False)
        if is_brief(study)
    ]
    return markdown(pd.DataFrame(lines)) if lines else ""


def curves(runs: pd.DataFrame) -> pd.DataFrame:
    """The largest study's plain rows, at IID and its most tasks."""
    study = runs[runs["whole"] & (runs["study"] == runs["study"].iloc[0])]
    plain = study[study["Method"] == study["row"].map(row_label)]
    iid = plain[plain["setting"].str.startswith("IID")]
    return iid[iid["setting"] == iid["setting"].iloc[-1]].drop_duplicates("row")


def picture_key(runs: pd.DataFrame) -> str:
    return digest([run.job.key for run in curves(runs)["stored"]])[:16]


def picture(runs: pd.DataFrame) -> bytes:
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    shown = curves(runs)
    for row, label, run in zip(shown["row"], shown["Method"], shown["stored"], strict=True):
        colour, marker = LOOKS[row]
        steps = run.record.data["classes_seen"], run.accuracy.steps
        axes.plot(*steps, color=colour, marker=marker, label=label)
    axes.set_title(f"{shown['study'].iloc[0]}; {shown['setting'].iloc[0]}", fontsize=9)
    axes.set(xlabel="Classes learned", ylabel="Accuracy on all of them (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    png = io.BytesIO()
    figure.savefig(png, dpi=130, metadata={"Comment": picture_key(runs)})
    return png.getvalue()


def headline(runs: pd.DataFrame) -> pd.DataFrame:
    """The largest study on each backbone, and the first that has a whole run of Fed-Duet."""
    duet = runs[runs["row"].str.startswith("fedduet") & runs["whole"]]
    studies = [*runs.groupby("backbone")["study"].first(), *duet["study"].head(1)]
    shown = runs["whole"] | runs["by round"]
    return runs[runs["study"].isin(studies) & shown & ~runs["trial"]]


def pages(runs: pd.DataFrame) -> dict[Path, str]:
    """Each page with the text between its two marks made anew."""
    blocks = {
        ROOT / "README.md": "\n".join(sections(headline(runs))),
        ROOT / "docs" / "results.md": "\n".join([*sections(runs), brief_table(runs)]),
    }
    filled = {}
    for path, block in blocks.items():
        before, _, after = path.read_text("utf-8").split("<!-- measured -->\n")
        filled[path] = "<!-- measured -->\n".join([before, block, after])
    return filled


if __name__ == "__main__":
    measured = read_runs(ROOT / "measured")
    for page, text in pages(measured).items():
        write_text(page, text)
    with atomic(PICTURE) as scratch:
        scratch.write_bytes(picture(measured))
