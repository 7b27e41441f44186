"""paper.pdf: all tables and figures in one document."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.paper.caption import backbone_name, caption_for_latex
from fedduet.paper.figures.render import draw, saved
from fedduet.paper.latex import template
from fedduet.paper.measures import Results
from fedduet.paper.output import Output
from fedduet.paper.tables import as_latex
from fedduet.paper.targets import title


def write(output: Output, results: Results) -> list[bytes]:
    if not shutil.which("pdflatex"):
        raise UserError("paper.pdf needs pdflatex (Debian: texlive-latex-recommended).")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        items: list[dict[str, object]] = []
        for i, section in enumerate(output.sections, start=1):
            if section.target.drawing:
                (folder / f"{i}.pdf").write_bytes(saved(draw(section, results).figure, "pdf"))
                caption, _ = caption_for_latex(section, results)
                items.append({"title": title(section.name), "caption": caption})
            else:
                (folder / f"{i}.tex").write_text(as_latex(section, results, output.key), "utf-8")
                items.append({"number": section.number, "caption": None})
        config = output.plan.config
        facts = {"key": output.key, "preset": config.preset, "backbone": backbone_name(config)}
        (folder / "paper.tex").write_text(
            template("paper.tex.j2").render(items=items, **facts), "utf-8"
        )
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise UserError(f"pdflatex failed:\n{done.stdout[-1500:]}")
        return [(folder / "paper.pdf").read_bytes()]
