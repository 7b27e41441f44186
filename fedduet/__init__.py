"""Federated continual learning on CLIP: the methods, runs and tables of the Fed-Duet paper."""
