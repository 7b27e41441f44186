"""The conceptual anchors of Fed-Duet's prompt pool (§3.1)."""

from pathlib import Path

import numpy as np
import open_clip
import torch

from fedduet.backbone.clip import Backbone
from fedduet.backbone.jobs import Anchors
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.core.files import Format
from fedduet.core.seeds import derive

FORMAT = Format("fedduet-anchors", 1)


def build(job: Anchors, results: Path, compute: Compute = AUTO) -> None:
    backbone = Backbone.load(job.weights.output(results).parent, torch.device("cpu"))
    anchors = compute_anchors(backbone, job.clusters, job.seed)
    FORMAT.write_arrays(job.output(results), {"anchors": anchors})


def compute_anchors(backbone: Backbone, clusters: int, seed: int) -> np.ndarray:
    """K-means centroids [K, W] of the ImageNet-1k class names, each the mean of its tokens."""
    from sklearn.cluster import KMeans  # slow to import, and runs only read anchors

    names = open_clip.IMAGENET_CLASSNAMES
    if clusters > len(names):
        raise UserError(f"cannot make {clusters} anchors from {len(names)} class names.")
    words = torch.stack([backbone.words(name).mean(dim=0) for name in names]).cpu().numpy()
    state = int(derive(seed, "anchors").integers(2**32))
    return KMeans(clusters, n_init=10, random_state=state).fit(words).cluster_centers_


def read_anchors(path: Path) -> np.ndarray:
    return FORMAT.read_arrays(path)["anchors"]
