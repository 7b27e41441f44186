"""The open_clip model: fetching it, running its towers, and what is computed from it once."""
