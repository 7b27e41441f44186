# yaml-language-server: $schema=workflow/schemas/config.schema.json
#
# demo:  no download, a few minutes on any laptop
# quick: a first real table on one GPU
# paper: the paper's experiments
preset: demo

# Any other key replaces the preset's value; docs/configuration.md lists them. For example:
# archives: ~/datasets
# methods: [fedduet, fedclip, zeroshot]
# own_methods: [examples/promptfl.py]
# settings:
#   fedprox: {mu: 0.1}
