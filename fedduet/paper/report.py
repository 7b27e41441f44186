"""report.html: one self-contained page with every table, figure, verdict and run."""

import base64
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from fedduet.data.source import source
from fedduet.paper import caption
from fedduet.paper.comparison import claims_csv, comparison_csv, findings
from fedduet.paper.figures.embedding import NoEmbeddings
from fedduet.paper.figures.partitions import draw_partition
from fedduet.paper.figures.render import draw, saved
from fedduet.paper.frame import numbers
from fedduet.paper.layout import arrange_all, number
from fedduet.paper.measures import Results, Stored
from fedduet.paper.printed import printed
from fedduet.paper.request import Request, Section
from fedduet.paper.studies import read_runs, studies
from fedduet.paper.targets import READINGS, title
from fedduet.paper.verdicts import VERDICTS

LABELS = dict(zip(READINGS, ("Fed-Duet", "Fed-Duet (released code)"), strict=True))


def write(request: Request, results: Results, records: Sequence[Path] = ()) -> list[bytes]:
    """The page, comparison.csv and claims.csv. With partial `results`, gaps are marked.

    The `records` are shown too, by study, whether or not the request has a place for them.
    """
    measured = [(section, numbers(section, results)) for section in request.sections]
    found = findings(measured)
    by_reading = {row: [finding for finding in found if finding.reading == row] for row in READINGS}
    paths = dict.fromkeys(path for section in request.sections for path in section.paths)
    runs = results.runs(paths)
    listed = {run.path: run for run in [*map(Stored, records), *runs]}
    by_study = read_runs(records)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.j2").render(
        key=request.key,
        setting=request.setting,
        partial=results.partial,
        planned=sum(path.startswith("runs/") for path in paths),
        findings=list(zip(*by_reading.values(), strict=True)),
        tallies={
            LABELS[row]: Counter(finding.verdict for finding in of_reading)
            for row, of_reading in by_reading.items()
        },
        verdicts=VERDICTS[::-1],
        sections=[_shown(section, cells, results) for section, cells in measured],
        partitions=_partitions(runs),
        finished=len(runs),
        studies=list(studies(by_study)),
        records=len(by_study),
        runs=sorted(listed.values(), key=lambda run: run.job.name),
        mean=fmean,
        has=results.has,
        printed=printed,
        number=number,
        title=title,
    )
    return [page.encode(), comparison_csv(measured), claims_csv(found)]


def _shown(section: Section, cells: pd.DataFrame, results: Results) -> dict[str, Any]:
    text = caption.as_text(section, caption.describe(section, cells, results))
    picture, layouts, stand_ins = None, [], set()
    if not section.drawing:
        layouts = arrange_all(section, cells)
        for cell in section.cells:
            if cell.printed_as and cell.printed_as.dataset != cell.key.dataset:
                stand_ins.add(cell.printed_as.dataset)
    elif cells["by_seed"].map(len).any():
        if (cells["missing"] & cells["by_seed"].map(bool)).any():
            text += " Some of these values rest on fewer seeds, since the others have not run."
        try:
            picture = _embedded(draw(section, _so_far(cells, results), results).figure)
        except NoEmbeddings as error:
            text += f" It is not drawn: {error}"
    return {
        "name": section.name,
        "caption": text,
        "comparable": section.comparable,
        "missing": sum(not results.has(path) for path in section.paths),
        "jobs": len(section.paths),
        "stand_ins": [source(name).label for name in sorted(stand_ins)],
        "layouts": layouts,
        "picture": picture,
    }


def _so_far(cells: pd.DataFrame, results: Results) -> pd.DataFrame:
    """The cells that have finished seeds, each with their mean and the first one's file."""
    cells = cells[cells["by_seed"].map(bool)]
    paths = [next(s[0].path for s in seeds if results.has(s[0].path)) for seeds in cells["sources"]]
    return cells.assign(value=cells["by_seed"].map(fmean), missing=False, path=paths)


def _partitions(runs: list[Stored]) -> dict[str, str]:
    """One picture for each kind of split, with a strip for each seed."""
    splits: dict[str, dict[int, Stored]] = defaultdict(dict)
    for run in runs:
        split = run.job.partition
        name = (
            f"{run.record.data['label']}, {split.scheme}, T={split.tasks}, {split.clients} clients"
        )
        if split.schedule != "together":
            name += f", {split.schedule}"
        splits[name][split.seed] = run
    return {name: _embedded(draw_partition(by_seed)) for name, by_seed in sorted(splits.items())}


def _embedded(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(saved(figure, "png")).decode()
