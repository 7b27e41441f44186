"""What a study's Snakefile needs in order to use the installed rules: `include: RULES`."""

from fedduet.core.source_code import LAYOUT

RULES = str(LAYOUT / "workflow" / "rules" / "all.smk")
