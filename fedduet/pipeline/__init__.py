"""From a configuration to jobs; one job in a process; status and cost."""
