"""Raw counts from a model, and metrics from raw counts."""
