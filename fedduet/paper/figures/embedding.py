"""t-SNE of the final test features: Figure 6."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedduet.core.errors import UserError
from fedduet.federation.record import EMBEDDINGS
from fedduet.paper.csv_files import as_csv
from fedduet.paper.figures.style import LOOKS, WIDTH, Drawing, legend
from fedduet.paper.frame import rows
from fedduet.paper.measures import Results


class NoEmbeddings(UserError):
    """The report shows this in place of the figure."""


def draw(cells: pd.DataFrame, results: Results) -> Drawing:
    from sklearn.manifold import TSNE  # slow to import

    figure, table = Figure((WIDTH, 4.2)), []
    looks = list(LOOKS.values())[:12]
    for axes, cell in zip(
        figure.subplots(1, len(cells), squeeze=False)[0], rows(cells), strict=True
    ):
        run, labels = results.read(cell.path), cell.labels
        if not run.has_array(EMBEDDINGS):
            raise NoEmbeddings(
                f"{run.job.name} was exported without the embeddings that Figure 6 draws. Where "
                "it was trained, run `fedduet export figure6`, and import that bundle."
            )
        features, tasks = run.array(EMBEDDINGS).astype(np.float32), run.array("final/tasks")
        perplexity = min(30, (len(features) - 1) / 3)
        points = TSNE(perplexity=perplexity, random_state=0).fit_transform(features)
        for task in np.unique(tasks):
            colour, marker = looks[task % len(looks)]
            style = {"c": colour, "marker": marker, "linewidths": 0, "label": f"Task {task}"}
            axes.scatter(*points[tasks == task].T, s=10, **style)
        title = f"{labels['dataset']}, {labels['partition']}, {labels['tasks']}"
        axes.set(title=title, xticks=[], yticks=[], box_aspect=1)
        axes.spines[:].set(visible=True, color="#BBBBBB")
        table += [[*cell.key[1:4], t, *xy] for t, xy in zip(tasks, points.tolist(), strict=True)]
    legend(figure)
    return Drawing(figure, as_csv(["dataset", "partition", "tasks", "task", "x", "y"], table))
