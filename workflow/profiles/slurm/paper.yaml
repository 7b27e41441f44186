preset: paper
