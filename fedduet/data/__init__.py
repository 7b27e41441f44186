"""Archives, prepared images, task streams and partitions. Nothing here imports torch."""
