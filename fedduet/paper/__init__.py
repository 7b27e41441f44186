"""Which runs each table needs, and its rendering. Nothing here imports torch."""
