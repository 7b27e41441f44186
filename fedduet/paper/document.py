"""paper.pdf: all tables and figures in one document."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.paper import caption, tables
from fedduet.paper.figures.render import draw, saved
from fedduet.paper.frame import numbers
from fedduet.paper.latex import template
from fedduet.paper.measures import Results
from fedduet.paper.request import Request
from fedduet.paper.targets import title


def write(request: Request, results: Results) -> list[bytes]:
    if not shutil.which("pdflatex"):
        raise UserError("paper.pdf needs pdflatex (Debian: texlive-latex-recommended).")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        items: list[dict[str, object]] = []
        for i, section in enumerate(request.sections, start=1):
            cells = numbers(section, results)
            if section.drawing:
                figure = draw(section, cells, results).figure
                (folder / f"{i}.pdf").write_bytes(saved(figure, "pdf"))
                texts = caption.as_latex(section, caption.describe(section, cells, results))
                items.append({"title": title(section.name), **texts})
            else:
                table = tables.as_latex(section, cells, results, request.key)
                (folder / f"{i}.tex").write_text(table, "utf-8")
                items.append({"number": section.number, "caption": None})
        setting = request.setting
        facts = {"key": request.key, "preset": setting.preset, "backbone": setting.backbone}
        (folder / "paper.tex").write_text(
            template("paper.tex.j2").render(items=items, **facts), "utf-8"
        )
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise UserError(f"pdflatex failed:\n{done.stdout[-1500:]}")
        return [(folder / "paper.pdf").read_bytes()]
