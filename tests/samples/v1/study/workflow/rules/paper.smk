# From run records to tables, figures, the report and the PDF: one rule for each.


def order_inputs(name):
    @cache
    def paths():
        try:
            order = ordered(name)
        except UserError as error:  # Snakemake would bury any other exception in a traceback
            sys.exit(f"fedduet: cannot plan {name}: {error}")
        if workflow.is_main_process:
            place_order(order)
        return [order_file(order), *(job.output(RESULTS) for job in order.jobs.values())]

    return lambda wildcards: list(map(str, paths()))


def everything(wildcards):
    wanted = list(NAMES)
    if not shutil.which("pdflatex"):
        print("fedduet: there is no pdflatex, so paper.pdf is left out.", file=sys.stderr)
        wanted.remove("paper")
    return [str(RESULTS / files(name)[0]) for name in wanted]


for name in NAMES:

    rule:
        name:
            f"experiment_{name}" if name in PLAN.config.experiments else name
        input:
            order_inputs(name),
        output:
            [str(path) for path in outputs(PLAN, name)],
        log:
            f"results/logs/{name}.log",
        localrule: True
        conda:
            ENVIRONMENT
        params:
            command=lambda wildcards, input: [*FEDDUET, "render", input[0]],
        shell:
            "{params.command:q} --log {log:q}"
