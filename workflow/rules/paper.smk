# From run records to tables, figures, the report and the PDF: one rule for each.


@cache
def request(name):
    """The file whose age tells Snakemake whether the output is due."""
    try:
        output = planned_output(name)
    except UserError as error:  # Snakemake would bury any other exception in a traceback
        sys.exit(f"fedduet: cannot plan {name}: {error}")
    if not workflow.is_main_process:
        return str(request_file(output))
    return str(write_request(output, SCRATCH if only_looking() else None))


def records(name):
    request(name)  # which first sets damaged records aside
    # Their times do not count, since a node's clock may run ahead. The request says what is due.
    return [ancient(str(job.output(RESULTS))) for job in planned_output(name).jobs.values()]


def reported(name):
    """The output's files. `snakemake --report` shows the copies at the top of the results."""
    category = "Figures" if files(name, PLAN)[0].endswith(".pdf") and name != "paper" else "Tables"
    paths = places(RESULTS, PLAN.config.preset, files(name, PLAN))
    return [report(str(p), category=category) if p.parent == RESULTS else str(p) for p in paths]


def everything(wildcards):
    wanted = names(PLAN)
    if not shutil.which("pdflatex"):
        print("fedduet: there is no pdflatex, so paper.pdf is left out.", file=sys.stderr)
        wanted.remove("paper")
    return [str(RESULTS / files(name, PLAN)[0]) for name in wanted]


for name in NAMES:

    rule:
        name:
            f"experiment_{name}" if name in PLAN.config.experiments else name
        input:
            request=lambda wildcards, name=name: request(name),
            records=lambda wildcards, name=name: records(name),
        output:
            reported(name),
        log:
            f"results/logs/{name}.log",
        localrule: True
        conda:
            ENVIRONMENT
        params:
            command=lambda wildcards, input: [*FEDDUET, "render", input.request],
        shell:
            "{params.command:q} --log {log:q}"
