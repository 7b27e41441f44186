"""From a configuration to jobs. Every key is known before any job runs."""

import math
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from fedduet.backbone.folder import CHECKPOINTS
from fedduet.backbone.jobs import Anchors, AnyWeights, Compression, Features, Pruned, Student
from fedduet.config import Config, load_config, own_method_files, read_preset, validated
from fedduet.config.spelling import is_there, respelt, respelt_settings
from fedduet.core.errors import UserError, unknown
from fedduet.core.files import user_path
from fedduet.core.job import Job, with_inputs
from fedduet.core.names import slug
from fedduet.core.source_code import ROOT, submodules
from fedduet.data.jobs import Data, Own, Sizes
from fedduet.data.listing import FILES
from fedduet.data.rows import dataset_label
from fedduet.data.source import PACKAGE, Source, source, source_of
from fedduet.evaluation.jobs import Inversion
from fedduet.federation.settings import MethodSettings
from fedduet.pipeline import revisions, scenarios
from fedduet.pipeline.local_files import LocalFiles, link_store
from fedduet.plugins.own_methods import method_file
from fedduet.plugins.registry import FULL_TUNING, PEFT, Methods
from fedduet.runs.jobs import Run

T = TypeVar("T")
COMMON = ("rounds", "participation", "random_crop")
"""Top-level keys that reach every method with a setting of that name."""
TRAITS = ("personal", "inspected", "runs_tower")
MOST_RUNS = 20_000
LARGEST_SETTING = 65_536


class Plan:
    """Makes the runs of one configuration, and remembers them and their inputs in `jobs`."""

    def __init__(
        self, config: Mapping[str, Any], results: Path = Path("results"), dry: bool = False
    ) -> None:
        """With `dry`, nothing is written to `results` until `settle` is called."""
        self.methods = Methods(own_method_files(config))
        self.config, self.results = load_config(config, self.methods), results
        self.jobs: dict[str, Job] = {}
        self.announced: set[str] = set()
        """The keys of the runs whose repeating has been explained."""
        self.sections: dict[str, Any] = {}
        """The tables and figures that have been planned."""
        self._runs = 0
        self._varied: dict[str, Plan] = {"{}": self}
        self.given = dict(config)
        self._preset = respelt(read_preset(self.config.preset), self.methods)
        settings = {"settings": self._preset["settings"]}
        self._preset_settings = validated(Config, settings, f"preset {self.config.preset}").settings
        self._files = LocalFiles(results)
        self.weights = self._files.weights(self.config.backbone)
        self._dry = dry
        if not dry:
            self.settle()
        self._data: dict[str, Data] = {}
        lists = ("methods", "datasets", "partitions", "tasks", "seeds")
        if (cells := math.prod(len(getattr(self.config, key) or "1") for key in lists)) > MOST_RUNS:
            raise UserError(f"{', '.join(lists)} make {cells} runs; the limit is {MOST_RUNS}.")
        for row in self.config.settings:  # a typo is an error even if no table has that row
            self.settings(row)
        for row in self._preset_settings:
            try:
                self.settings(row)
            except UserError as error:
                raise UserError(f"preset {self.config.preset}: {error}") from None
        for row in filter(None, [*(self.config.methods or ()), self.config.ours]):
            self.settings(row)
        self._own: dict[str, tuple[Path, Own]] = {}
        self.listed_datasets = list(map(self._name, self.config.datasets or ()))
        self._check_backbone()

    def settle(self) -> None:
        """Link the store to its place, and pin the revision of each backbone from a hub."""
        link_store(self.results, self.config.store)
        revisions.pin(self.config.backbone, self.weights.source, self.results)
        self._dry = False
        for plan in self._varied.values():
            if plan is not self:
                plan.settle()

    def check_data_options(self) -> None:
        entries = [self.config.datasets, *(e.datasets for e in self.config.experiments.values())]
        known = [slug(dataset_label(user_path(e))) for listed in entries for e in listed or ()]
        for name in self.config.data_options:
            if slug(Path(name).stem) not in known and slug(name) not in known:
                print(
                    f"fedduet: data_options names {name}, which is not in datasets.",
                    file=sys.stderr,
                )

    def varied(self, keys: Mapping[str, Any]) -> "Plan":
        """The plan with these keys replaced. Its jobs are remembered here too."""
        if (name := repr(dict(keys))) not in self._varied:
            self._varied[name] = Plan(self.given | dict(keys), self.results, self._dry)
            self._varied[name].jobs = self.jobs
        return self._varied[name]

    def banner(self) -> str:
        text = f"fedduet: preset {self.config.preset}, backbone {self.config.backbone}."
        if self.config.preset != "paper":
            text += " For the paper's experiments: --config preset=paper, or the SLURM profile."
        return text

    def datasets(self, usual: Sequence[str]) -> Sequence[str]:
        """The user's datasets of the same stream as `usual`, else the preset's, else those."""
        stream = self.source(usual[0]).stream
        known = submodules(PACKAGE)
        preset = [name for name in self._preset.get("datasets") or () if name in known]
        for listed in (self.listed_datasets, preset):
            if alike := [name for name in listed if self.source(name).stream == stream]:
                return alike
        return usual

    def source(self, dataset: str) -> Source:
        return source_of(self.data(dataset)) if dataset in self._own else source(dataset)

    def sites(self, dataset: str) -> int:
        """The number of clients that an own dataset names, or else 0."""
        return self._own[dataset][1].sites if dataset in self._own else 0

    def fixed_tasks(self, dataset: str) -> int:
        """The number of a dataset's domains, members or recorded steps, or else 0."""
        steps = self._own[dataset][1].steps if dataset in self._own else 0
        return steps or len(self.source(dataset).parts)

    def choices(self, key: str, usual: Sequence[T]) -> Sequence[T]:
        """A target's partitions or tasks. The user's list replaces them; a preset's narrows."""
        listed = getattr(self.config, key)
        if listed and key in self.given:
            return listed
        return [value for value in usual if value in (listed or usual)] or usual

    def settings(self, row: str, swept: Mapping[str, Any] | None = None) -> MethodSettings:
        """The settings of METHOD or METHOD:VARIANT. Later layers win."""
        method, _, variant = row.partition(":")
        kind, variants = self.methods.declaration(method).settings, self.methods.variants(method)
        if variant and variant not in variants:
            raise UserError(unknown(f"variant of {method}", variant, variants))
        papers = self.config.optimisers == "paper" and method in FULL_TUNING + PEFT
        common = {name: getattr(self.config, name) for name in COMMON if name in kind.model_fields}
        layers = {
            **(kind.paper_optimiser if papers else {}),
            **common,
            **self._preset_settings.get(method, {}),
            **{name: value for name, value in common.items() if name in self.given},
            **self.config.settings.get(method, {}),
            **variants.get(variant, {}),
            **(self._preset_settings.get(row, {}) if variant else {}),
            **self.config.settings.get(row, {}),
            **(swept or {}),
        }
        settings = validated(kind, respelt_settings(kind, layers), f"settings of {method}")
        for name, value in settings:
            if isinstance(value, int) and value > LARGEST_SETTING:
                limit = f"the limit is {LARGEST_SETTING}"
                raise UserError(f"settings of {method}: {name} is {value}; {limit}.")
        return settings

    def changed_settings(self, row: str) -> dict[str, Any]:
        """The row's settings that the preset or the user has set, with the values in force."""
        method = row.partition(":")[0]
        names = {**self._preset_settings.get(method, {}), **self.config.settings.get(method, {})}
        variant = self.methods.variants(method).get(row.partition(":")[2], {})
        names = {name: value for name, value in names.items() if name not in variant}
        names |= self._preset_settings.get(row, {}) | self.config.settings.get(row, {})
        values = self.settings(row).model_dump(mode="json")
        return {name: values[name] for name in names}

    def data(self, name: str) -> Data:
        if name not in self._data:
            config, (found, own) = self.config, self._own.get(name, (None, None))
            capped = config.train_per_class or config.test_per_class
            sample = config.sample
            generated = not (own or source(name).archives)
            if generated and "sample" not in config.model_fields_set:
                sample = "first"  # the demo's images are drawn at random already
            stored_name, stored = self._files.first_name(name, own) if own else (name, None)
            data = Data(
                name=stored_name,
                own=stored,
                label=own and own.label,
                found=found,
                reading=found and self.config.options_for(found),
                archives=() if own else self._files.archives(name, config.archives, config.verify),
                train_per_class=config.train_per_class,
                test_per_class=config.test_per_class,
                sample=sample if capped else "first",
            )
            if config.validation:
                sample = sample if config.train_per_class else "first"
                split = {"validation": config.validation, "test_per_class": None, "sample": sample}
                data = data.replaced(whole=data, **split)
            self._data[name] = data
            self._remember(self._data[name])
        return self._data[name]

    def sizes(self, dataset: str) -> Sizes:
        job = Sizes(data=self.data(dataset))
        self._remember(job)
        return job

    def inversion(self, dataset: str, seed: int) -> Inversion:
        job = Inversion(data=self.data(dataset), weights=self.weights, seed=seed)
        self._remember(job)
        return job

    def run(
        self,
        row: str,
        dataset: str,
        partition: str,
        tasks: int,
        seed: int,
        *,
        swept: Mapping[str, Any] | None = None,
        clients: int | None = None,
        compression: Compression | None = None,
        first_task_only: bool = False,
        trial: bool = False,
        unseen: str | None = None,
    ) -> Run:
        config, data = self.config, self.data(dataset)
        weights, authors = self._weights(compression, data), config.protocol == "authors"
        method, settings = row.partition(":")[0], self.settings(row, swept)
        declaration = self.methods.declaration(method)
        about = declaration.about
        apart = [*row.split(":")[1:], *(f"{name}={value}" for name, value in (swept or {}).items())]
        if compression:
            apart.append(compression)
        if first_task_only:
            apart.append("first task")
        if clients:
            apart.append(f"clients={clients}")
        is_joint = self.methods.is_joint(row)
        split = scenarios.planned(config, data, partition, tasks, seed, clients, is_joint)
        precision = self._precision()
        features = Features(
            data=data,
            weights=weights,
            test_only=not declaration.trains,
            crop_tests=authors,
            **precision,
        )
        template = tuple(config.template or ())
        if authors and not template:
            template = (about.authors_template,)
        clusters = settings.anchor_count()
        anchors = Anchors(weights=self.weights, clusters=clusters, seed=seed) if clusters else None
        other = (
            self._unseen(unseen)
            if unseen and about.open_vocabulary and not settings.has_head()
            else None
        )
        run = Run(
            method=method,
            settings=settings.model_dump(mode="json"),
            data=data,
            partition=split,
            weights=weights,
            features=features if about.features else None,
            anchors=anchors,
            evaluation=config.evaluation,
            protocol=config.protocol,
            template=template if about.template else (),
            files={name: self._declared_file(method, name) for name in about.files},
            **self._stop(settings, split.steps, first_task_only),
            user_code=dict(self.methods.user_code(method)),
            traits=tuple(flag for flag in TRAITS if vars(about)[flag]),
            trial=trial,
            unseen=other,
            unseen_features=features.replaced(data=other) if other and about.features else None,
            as_before=settings.as_before(),
            row=";".join(apart),
            **precision,
        )
        self._remember(run)
        if first_task_only and not run.stop_after_round:
            run = self._finished_or_longer(run)
            self._remember(run)
        return run

    def _precision(self) -> dict[str, Any]:
        """The fields of a job that runs the towers."""
        wanted = self.config.mixed_precision
        return {"mixed_precision": bool(wanted), "half_on_cpu": wanted == "always"}

    def _weights(self, compression: Compression | None, tested: Data) -> AnyWeights:
        if compression is None:
            return self.weights
        if compression == "pruned":
            return Pruned(whole=self.weights)
        # The caps on the tested images do not apply, so one student serves studies of any size.
        uncapped = {"train_per_class": None, "test_per_class": None, "validation": 0}
        plan = self.varied({"datasets": [self.config.student_data], **uncapped})
        data = plan.data(plan.listed_datasets[0])
        if data.name == tested.name:
            raise UserError(
                f"student_data: Table 9 tests on {tested.name}, so its backbone cannot be "
                "distilled on it. Name another dataset."
            )
        steps = self.config.student_steps
        return Student(whole=self.weights, data=data, steps=steps, **self._precision())

    def _finished_or_longer(self, run: Run) -> Run:
        """`run`, unless only a longer one has finished. That one has the same first task."""
        for stop in [*range(1, run.partition.steps), None]:
            longer = run.replaced(stop_after_task=stop)
            if longer.output(self.results).exists():
                return longer
        return run

    def _unseen(self, entry: str) -> Data:
        """Only its test images are needed."""
        few: dict[str, Any] = {} if self.config.validation else {"train_per_class": 1}
        if few and not self.config.test_per_class:
            few["sample"] = "first"  # it would choose only among images that are never read
        plan = self.varied({"datasets": [entry], **few})
        return plan.data(plan.listed_datasets[0])

    def _stop(self, settings: MethodSettings, tasks: int, first_task_only: bool) -> dict[str, Any]:
        """Ignore a stop that falls at the end of the run."""
        task, round_ = self.config.stop_after_task, self.config.stop_after_round
        task = task or (1 if round_ else tasks)
        if task > (most := 1 if first_task_only else tasks):
            task, round_ = most, None
        if round_ and round_ >= (settings.loop_schedule().rounds or 0):
            round_ = None
        return {
            "stop_after_task": task if round_ or task < tasks else None,
            "stop_after_round": round_,
        }

    def _declared_file(self, method: str, name: str) -> str:
        module = method_file(method, self.methods.user_code(method))
        path = module.parent / name
        if not path.is_file():
            raise UserError(f"{module} declares the file {name!r}, and there is no {path}.")
        return self._files.checksum(path)

    def _name(self, entry: str) -> str:
        """The name of a known dataset, or of the one in a folder or CSV file."""
        known = submodules(PACKAGE)
        if entry in known or not ("/" in entry or entry.lower().endswith(FILES) or is_there(entry)):
            source(entry)
            return entry
        path = user_path(entry)
        own = self._files.dataset(path, self.config.options_for(path))
        if (name := slug(own.label)) in known:
            name = f"own_{name}"
        if name in self._own:
            raise UserError(f"datasets: {self._own[name][0]} and {path} have one name. Rename one.")
        if max(own.sites, len(own.domains), own.steps) > 1000:
            raise UserError(f"datasets: {path} has more than 1,000 clients or domains, or steps.")
        self._own[name] = path, own
        return name

    def _remember(self, job: Job) -> None:
        if job.key not in self.jobs:
            self.jobs |= {needed.key: needed for needed in with_inputs([job])}
            self._runs += isinstance(job, Run)
        if self._runs > MOST_RUNS:
            raise UserError(f"this plans over {MOST_RUNS} runs: list fewer seeds or partitions.")

    def _check_backbone(self) -> None:
        backbone = self.weights.source
        name, _, tag = backbone.partition(":")
        known = name in ("demo", "hf-hub", "local-dir") or backbone == Config().backbone
        if not (known or self.weights.output(self.results).exists()):
            if Path(tag).suffix in CHECKPOINTS:
                _check_tag(name)
            else:
                _check_tag(name, tag)


@cache
def _check_tag(name: str, *tag: str) -> None:
    """In another process, since open_clip imports torch."""
    command = [sys.executable, "-m", "fedduet.backbone.tags", name, *tag]
    check = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if check.returncode:
        raise UserError(f"backbone: {check.stderr.strip()}")
