"""report.html: one self-contained page with every table, figure, verdict and run."""

import base64
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from fedduet.data.source import source
from fedduet.paper.caption import backbone_name, caption
from fedduet.paper.comparison import Filled, claims_csv, comparison_csv, findings
from fedduet.paper.figures.embedding import NoEmbeddings
from fedduet.paper.figures.partitions import draw_partition
from fedduet.paper.figures.render import draw, saved
from fedduet.paper.layout import arrange, number
from fedduet.paper.measures import Results, Stored
from fedduet.paper.output import Output
from fedduet.paper.printed import printed
from fedduet.paper.targets import READINGS, title
from fedduet.paper.verdicts import VERDICTS
from fedduet.plugins.registry import row_label
from fedduet.runs.jobs import Run


def write(output: Output, results: Results) -> list[bytes]:
    """The page, comparison.csv and claims.csv. With partial `results`, gaps are marked."""
    sections = [Filled(section, results) for section in output.sections]
    found = findings(sections)
    by_reading = {row: [finding for finding in found if finding.reading == row] for row in READINGS}
    stored = [result for job in output.jobs.values() if (result := results.get(job))]
    runs = [result for result in stored if isinstance(result.job, Run)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.j2").render(
        key=output.key,
        config=output.plan.config,
        backbone=backbone_name(output.plan.config),
        partial=results.partial,
        planned=sum(isinstance(job, Run) for job in output.jobs.values()),
        findings=list(zip(*by_reading.values(), strict=True)),
        tallies={
            row_label(row): Counter(f.verdict for f in row_findings)
            for row, row_findings in by_reading.items()
        },
        verdicts=VERDICTS[::-1],
        sections=[_section(filled, results) for filled in sections],
        partitions=_partitions(runs),
        runs=sorted(runs, key=lambda run: run.job.name),
        finished={run.job.key for run in runs},
        printed=printed,
        number=number,
        title=title,
    )
    return [page.encode(), comparison_csv(sections), claims_csv(found)]


def _section(filled: Filled, results: Results) -> dict[str, Any]:
    section = filled.section
    missing = sum(results.get(job) is None for job in section.jobs.values())
    drawn = bool(section.target.drawing) and not all(cell.missing for cell in filled.cells)
    keys = [(cell.spec.key, cell.spec.printed_as) for cell in filled.cells]
    stand_ins = {
        theirs.dataset for ours, theirs in keys if theirs and theirs.dataset != ours.dataset
    }
    text, picture = caption(section, results), None
    try:
        picture = _embedded(draw(section, results).figure) if drawn else None
    except NoEmbeddings as error:
        text += f" It is not drawn: {error}"
    return {
        "name": section.name,
        "caption": text,
        "comparable": filled.comparable,
        "missing": missing,
        "jobs": len(section.jobs),
        "stand_ins": [source(name).label for name in sorted(stand_ins)]
        * (not section.target.drawing),
        "layouts": [] if section.target.drawing else [arrange(*pair) for pair in filled.parts],
        "picture": picture,
    }


def _partitions(runs: list[Stored]) -> dict[str, str]:
    """One picture for each kind of split, with a strip for each seed."""
    splits: dict[str, dict[int, Stored]] = defaultdict(dict)
    for run in runs:
        split = run.job.partition
        name = (
            f"{run.record.data['label']}, {split.scheme}, T={split.tasks}, {split.clients} clients"
        )
        splits[name][split.seed] = run
    return {name: _embedded(draw_partition(by_seed)) for name, by_seed in sorted(splits.items())}


def _embedded(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(saved(figure, "png")).decode()
