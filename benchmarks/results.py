"""Writes what the README and the manual say of measured/: python -m benchmarks.results."""

import io
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks import reproduction, untrained
from benchmarks.reproduction import markdown
from fedduet.core.files import atomic, write_text
from fedduet.core.source_code import ROOT, digest
from fedduet.paper import studies
from fedduet.paper.figures.style import LOOKS
from fedduet.paper.studies import AS_PRINTED, label
from fedduet.plugins.registry import FULL_TUNING, PEFT
from fedduet.runs.bundle import RUNS

PICTURE = ROOT / "docs" / "results.png"
MARK = "<!-- measured -->\n"
REFERENCES = ("zeroshot", "fed_ridge", "fed_moments")
HEADLINE = "IID, T=5"


def read_runs(bundle: Path) -> pd.DataFrame:
    return studies.read_runs(bundle.glob(RUNS))


def all_studies(runs: pd.DataFrame) -> str:
    parts = []
    for study in studies.studies(runs):
        parts.append(f"**{study.name}**: {study.details}\n")
        parts += [f"{caption}\n\n{markdown(table)}" for caption, table in study.tables]
    return "\n".join(parts)


def at_the_papers_size(runs: pd.DataFrame) -> pd.DataFrame:
    """Whole runs on CIFAR-100, with the paper's backbone and settings."""
    plain = runs[runs["as printed"] & runs["whole"] & (runs["Method"] == runs["row"].map(label))]
    return plain[[run.job.data.name == "cifar100" for run in plain["stored"]]]


def headline_table(runs: pd.DataFrame) -> str:
    runs = at_the_papers_size(runs)
    runs = runs[runs["setting"] == HEADLINE]
    lines = []
    for row in ("fedduet", *PEFT[-2::-1], *FULL_TUNING, *REFERENCES):
        own = runs[runs["row"] == row]
        lines.append(
            {
                "Method": f"*{label(row)}*" if row in REFERENCES else label(row),
                "Printed in the paper": studies.printed_accuracy(runs["stored"].iloc[0].job, row),
                "Measured here": studies.accuracy(own) if len(own) else "not run",
            }
        )
    return markdown(pd.DataFrame(lines))


def picture_key(runs: pd.DataFrame) -> str:
    return digest([run.job.key for run in at_the_papers_size(runs)["stored"]])[:16]


def picture(runs: pd.DataFrame) -> bytes:
    """Last accuracy in each of Table 1's settings. Printed values are dashed and hollow."""
    shown = at_the_papers_size(runs)
    table = studies.accuracy_table(shown).set_index("Method")
    table = table[[name for name in table.columns if not name.startswith("MB")]]
    figure = Figure((7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    rows = {label(row): row for row in LOOKS}
    lasts = table.map(lambda text: float(text.split()[2]) if text else float("nan"))
    for name, values in lasts.sort_values(table.columns[0], ascending=False).iterrows():
        plain = str(name).removesuffix(AS_PRINTED)
        colour, marker = LOOKS[rows[plain]]
        (line,) = axes.plot(values.to_numpy(), color=colour, marker=marker, label=name)
        if plain == name:
            line.set_label(f"{name}, measured")
        else:
            line.set(linestyle="--", markerfacecolor="white")
    axes.set_xticks(range(len(table.columns)), [name.replace(", ", "\n") for name in table.columns])
    axes.set_title("CIFAR-100 on ViT-B/16, in the six settings of Table 1", fontsize=10)
    axes.set_ylabel("Accuracy after the last task (%)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center", fontsize=9)
    png = io.BytesIO()
    figure.savefig(png, dpi=130, metadata={"Comment": picture_key(runs)})
    return png.getvalue()


def pages(bundle: Path) -> dict[Path, str]:
    """Each page, with the text between each pair of its marks made anew."""
    runs, states = read_runs(bundle), reproduction.States(bundle)
    blocks = {
        ROOT / "README.md": [headline_table(runs), states.summary()],
        ROOT / "docs" / "results.md": [all_studies(runs), untrained.table(runs), states.costs()],
        ROOT / "docs" / "reproduction.md": [states.tables(), states.figures(), states.claims()],
    }
    filled = {}
    for path, texts in blocks.items():
        parts = path.read_text("utf-8").split(MARK)
        parts[1::2] = texts
        filled[path] = MARK.join(parts)
    return filled


if __name__ == "__main__":
    for page, text in pages(ROOT / "measured").items():
        write_text(page, text)
    with atomic(PICTURE) as scratch:
        scratch.write_bytes(picture(read_runs(ROOT / "measured")))
