"""From run records to tables."""


def table_records(wildcards):
    rows = ORDERS[wildcards.table].rows
    return [str(RESULTS / path) for row in rows for path in row.records]


rule table:
    """A table in its preset's folder, and a copy at the top of results/."""
    input:
        order=lambda wildcards: str(order_file(ORDERS[wildcards.table], RESULTS)),
        records=table_records,
    output:
        multiext(f"results/{PLAN.config.preset}/{{table}}", ".tex", ".csv"),
        multiext("results/{table}", ".tex", ".csv"),
    log:
        "results/logs/table/{table}.log",
    localrule: True
    wildcard_constraints:
        table="|".join(ORDERS),
    shell:
        "{FEDDUET} render {input.order:q} 2>&1 | tee {log:q}"
