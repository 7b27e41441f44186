"""Every table and figure of the paper, as data: its runs, what it measures, and its layout."""

from dataclasses import replace
from typing import Any

from fedduet.paper.targets import Arm, Part, Target
from fedduet.plugins.registry import FULL_TUNING, PEFT

ALL = FULL_TUNING + PEFT
BOTH, TINY = ("cifar100", "tinyimagenet"), ("tinyimagenet",)
SKEWED, EVERY = ("iid", "beta0.1"), ("iid", "beta0.5", "beta0.1")
AVG_LAST = ("avg_acc", "last_acc")
RECALLS = ("i2t_r1", "i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10")
DUET = (Arm("Fed-Duet", ours=True),)


def sweep(name: str, setting: str, *values: float, across: str = "") -> tuple[Arm, ...]:
    return tuple(Arm(f"{v:g}", f"{name}={v:g}", {setting: v}, across=across) for v in values)


def choice(name: str, setting: str, *options: tuple[str, str, Any]) -> tuple[Arm, ...]:
    """Each option is a label, its name in reported.csv and the setting's value; ours is last."""
    return tuple(
        Arm(label, f"{name}={short}", {setting: value}, ours=label == options[-1][0])
        for label, short, value in options
    )


def table(caption: str, *parts: Part) -> Target:
    return Target(caption, parts)


BASE = {"cross_modal_weight": 0, "stability_weight": 0}
ABLATIONS = (
    Arm("Fed-Duet (Base w/o PE)", "ablation=base_no_pe", BASE | {"pathways": "semantic"}),
    Arm("Fed-Duet (Base w/o SE)", "ablation=base_no_se", BASE | {"pathways": "parametric"}),
    Arm("Fed-Duet (Base)", "ablation=base", BASE),
    Arm("Fed-Duet (Base + cross-modal)", "ablation=base_cross_modal", {"stability_weight": 0}),
    Arm("Fed-Duet (Base + stability)", "ablation=base_stability", {"cross_modal_weight": 0}),
    Arm("Fed-Duet (Full)", "ablation=full", ours=True),
)
EXPERTS = tuple(
    Arm(str(e), f"experts={e};top_k={k}", {"experts": e, "top_k": k}, across=f"k={k}")
    for e, k in ((2, 2), (4, 2), (8, 2), (8, 4), (16, 2), (16, 4), (16, 8))
)
WEIGHTS = (
    *sweep("alpha", "balance_weight", 0.01, 0.1, 1, 10, across="α"),
    *sweep("eta", "cross_modal_weight", 0.01, 0.1, 1, 10, across="η"),
    *sweep("gamma", "stability_weight", 0.01, 0.1, 1, 10, across="γ"),
)

UNTOUCHED = Arm(
    "Zero-shot CLIP, authors' protocol",
    "protocol=authors",
    row="zeroshot",
    keys={"protocol": "authors"},
)
"""The paper's baselines in Tables 3, 4, 17 and 18 all lie near one value, which may be this."""
AS_DESCRIBED = Arm(
    "Zero-shot CLIP, pruned as described", "pruned", row="zeroshot", compression="pruned"
)

RETRIEVAL = Part(
    "3",
    RECALLS,
    PEFT,
    mean="recall_mean",
    beside_zeroshot=UNTOUCHED,
    columns=("group", "metric"),
    delta=True,
)
RETRIEVAL_CAPTION = "Recall (%) after the last task, as a mean over the clients' test images."
ALIGNMENT = Part(
    "4",
    ("alignment",),
    PEFT,
    each="task",
    mean="alignment_mean",
    beside_zeroshot=UNTOUCHED,
    columns=("step",),
    delta=True,
)
ALIGNMENT_CAPTION = (
    "Alignment (Eq. 12) of each method's trained features after each task, as a mean over clients."
)
INVERSION = Part(
    "5b",
    ("psnr", "ssim", "psnr_gain"),
    each="attack",
    title="Inversion of a summary",
    corner="Step",
    rows="step",
    columns=("across", "group", "metric"),
    bold=False,
)
FINE_GRAINED = Part(
    "8",
    ("final_acc",),
    PEFT,
    datasets=("mtil",),
    each="part",
    mean="final_acc_mean",
    title="On each dataset, after the last task",
    columns=("step",),
    delta=True,
)
STRATEGY = Part(
    "", datasets=BOTH, mean="avg_acc_mean", columns=("dataset", "partition"), delta=True
)
BY_ROUND = Part("", arms=DUET, each="round", corner="Round", rows="step", bold=False, changes=True)
CURVES = Part("", ("step_acc",), ALL, datasets=BOTH, tasks=(5, 10), each="task")
FINAL_MODEL = Part("", ("last_acc",), arms=DUET, datasets=BOTH, tasks=(10,), one_seed=True)

TARGETS = {
    "table1": table(
        "Class-incremental accuracy (%). Avg is the mean over the T steps of the accuracy on all "
        "classes seen; Last is that accuracy after the final task.",
        Part(
            "1",
            AVG_LAST,
            ALL,
            datasets=BOTH,
            partitions=EVERY,
            tasks=(5, 10),
            columns=("partition", "tasks", "metric"),
        ),
    ),
    "table2": table(
        "Domain-incremental accuracy (%). A step's accuracy is the unweighted mean over the "
        "domains seen.",
        Part("2", AVG_LAST, PEFT, datasets=("domainnet",), delta=True),
    ),
    "table3": table(RETRIEVAL_CAPTION, RETRIEVAL),
    "table4": table(ALIGNMENT_CAPTION, ALIGNMENT),
    "table5": table(
        "Laplace noise of scale σ on Fed-Duet's summaries. PSNR (dB) and SSIM are against the "
        "best-matching image of the summary's batch. Gain (dB) is what is left beyond a grey "
        "picture and beyond chance. A batch of one is the control.",
        Part(
            "5a",
            AVG_LAST,
            arms=sweep("sigma", "summary_noise", 0, 0.1, 1, 10),
            datasets=BOTH,
            title="Accuracy (%)",
            corner="σ",
            columns=("dataset", "metric"),
        ),
        INVERSION,
    ),
    "table5_pictures": Target(
        "The pictures behind Table 5b, each beside the image of its batch that it matches best.",
        (replace(INVERSION, one_seed=True),),
        "inversions",
    ),
    "table6": table(
        "Fed-Duet's components: accuracy and forgetting (Eq. 7) in per cent. PE and SE are the "
        "parametric and semantic experts; Base has neither auxiliary loss.",
        Part(
            "6",
            ("avg_acc", "forgetting"),
            ("fed_cprompt", "powder", "pfedmoap"),
            ABLATIONS,
            datasets=TINY,
            partitions=("beta0.1",),
            delta=True,
        ),
    ),
    "table7": table(
        "The datasets, counted from the prepared images.",
        Part(
            "7",
            ("n_classes", "n_train", "n_test", "n_total"),
            datasets=(*BOTH, "domainnet", "mtil"),
            each="dataset",
            corner="Dataset",
            rows="dataset",
            bold=False,
        ),
    ),
    "table8": table(
        "Task-incremental accuracy (%): the task is named at test time.",
        FINE_GRAINED,
        replace(
            FINE_GRAINED,
            metrics=("acc",),
            mean="acc_mean",
            title="Mean over the datasets seen, after each task; the paper seems to print this",
        ),
    ),
    "table9": table(
        "Accuracy (%) on a distilled student, whose towers lack the blocks that the authors' code "
        "drops. The pruned row lacks the first two and last two instead, as the paper describes.",
        Part(
            "9a",
            AVG_LAST,
            PEFT,
            datasets=BOTH,
            tasks=(5, 10),
            compression="student",
            beside_zeroshot=AS_DESCRIBED,
            ids={"tinyimagenet": "9b"},
            columns=("dataset", "tasks", "metric"),
        ),
    ),
    "table10": table(
        "Fed-Duet's Avg accuracy (%) against its sizes.",
        Part("10a", arms=EXPERTS, title="Experts and top-k", corner="Experts", columns=("across",)),
        Part(
            "10b",
            arms=sweep("clusters", "pool_size", 8, 16, 32, 64, 128),
            title="K-means clusters",
            corner="Clusters",
        ),
    ),
    "table11": table(
        "Fed-Duet's Avg accuracy (%) against its weights.",
        Part("11a", arms=WEIGHTS, title="Loss weights", corner="Value", columns=("across",)),
        Part(
            "11b",
            arms=sweep("lambda", "local_weight", 0, 0.25, 0.5, 0.75, 1),
            datasets=BOTH,
            title="Fusion coefficient",
            corner="λ",
            columns=("dataset",),
        ),
    ),
    "table12": table(
        "Fed-Duet's Avg accuracy (%) by the order of its stages.",
        replace(
            STRATEGY,
            id="12",
            corner="Output",
            columns=("dataset",),
            arms=choice(
                "schedule",
                "order",
                ("Semantic first", "semantic_first", "semantic_first"),
                ("Joint", "joint", "joint"),
                ("Parametric first", "parametric_first", "parametric_first"),
            ),
        ),
    ),
    "table13": table(
        "Fed-Duet's Avg accuracy (%) by when its second stage starts. The first stage is rounded "
        "down to whole rounds, and has one at least.",
        replace(
            STRATEGY,
            id="13",
            corner="Switch",
            partitions=SKEWED,
            arms=choice(
                "transition",
                "switch",
                ("R/4", "0.25", 0.25),
                ("3R/4", "0.75", 0.75),
                ("R/2", "0.5", 0.5),
            ),
        ),
    ),
    "table14": table(
        "Fed-Duet's Avg accuracy (%) by how its prompt pool starts.",
        replace(
            STRATEGY,
            id="14",
            corner="Pool",
            datasets=("cifar100",),
            partitions=EVERY,
            columns=("partition",),
            arms=choice(
                "pool_init",
                "pool_start",
                ("Normal", "random", "normal"),
                ("Uniform", "uniform", "uniform"),
                ("K-means", "kmeans", "kmeans"),
            ),
        ),
    ),
    "table15": table(
        "Fed-Duet's Avg accuracy (%) by how prompts are dispatched.",
        replace(
            STRATEGY,
            id="15",
            corner="Dispatch",
            partitions=SKEWED,
            arms=choice(
                "selection", "dispatch", ("Random", "random", "random"), ("Gate", "gate", "gate")
            ),
        ),
    ),
    "table16": table(
        "Avg accuracy (%) and its sample standard deviation over seeds.",
        Part(
            "16",
            methods=PEFT,
            datasets=BOTH,
            partitions=SKEWED,
            columns=("dataset", "partition"),
            spread=True,
        ),
    ),
    "table17": table(RETRIEVAL_CAPTION, replace(RETRIEVAL, id="17", datasets=TINY)),
    "table18": table(ALIGNMENT_CAPTION, replace(ALIGNMENT, id="18", datasets=TINY)),
    "table19": table(
        "Fed-Duet's alignment after each round of the first task, with Eq. 12's two terms.",
        replace(BY_ROUND, id="19", metrics=("alignment", "positive_sim", "negative_sim")),
    ),
    "table20": table(
        "Fed-Duet's recall (%) after each round of the first task.",
        replace(BY_ROUND, id="20", metrics=RECALLS, columns=("group", "metric")),
    ),
    "figure2": Target(
        "Accuracy on all classes seen, as classes are learned. Bands are one standard deviation "
        "over seeds.",
        (replace(CURVES, id="figure2"),),
        "curves",
    ),
    "figure3": Target(
        "(a) Stability and plasticity (Eqs. 8 and 9), as means over the steps. (b) Utility (Eq. "
        "10). (c) All bytes sent up and down. (d) The memory that a client's work adds. Bars and "
        "bands are one standard deviation over seeds.",
        (
            Part("figure3", ("stability", "plasticity", "traffic_mb", "memory_mib"), ALL),
            Part("figure3", ("utility",), ALL, each="zeta"),
        ),
        "tradeoff",
    ),
    "figure4": Target(
        "Accuracy on all classes seen, with 20 clients. Bands are one standard deviation over "
        "seeds.",
        (replace(CURVES, id="figure4", methods=PEFT, tasks=(10,), clients=20),),
        "curves",
    ),
    "figure5": Target(
        "Accuracy on all classes seen, with and without label skew. Bands are one standard "
        "deviation over seeds.",
        (replace(CURVES, id="figure5", partitions=SKEWED),),
        "curves",
    ),
    "figure6": Target(
        "t-SNE of Fed-Duet's features of up to 2,000 test images after the last task.",
        (replace(FINAL_MODEL, id="figure6"),),
        "embedding",
    ),
    "figure7": Target(
        "How often Fed-Duet's final routers choose each expert for a task's test images, in each "
        "block of the image tower.",
        (replace(FINAL_MODEL, id="figure7"),),
        "experts",
    ),
}

COSTS = "figure3_costs"
SHORT_RUNS = Target(
    "Figure 3's traffic and memory, from short runs of two tasks with two rounds each. There are "
    "four training images of each class, which under the paper's settings is one batch for each "
    "client. Traffic is all bytes sent up and down, and memory is what a client's work adds.",
    (Part(COSTS, ("traffic_mb", "memory_mib"), ALL, one_seed=True),),
    keys={"train_per_class": 4, "test_per_class": 1, "rounds": 2, "stop_after_task": 2},
)
"""These costs follow mostly from shapes, so they can be measured long before Figure 3 has run.

The target is built only when it is named, since Figure 3 itself shows the same for whole runs.
"""
