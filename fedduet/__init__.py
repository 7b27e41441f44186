"""Federated continual learning on CLIP: the methods, runs and tables of the Fed-Duet paper."""

import sys

from fedduet.aliases import Importer

sys.meta_path.insert(0, Importer)
