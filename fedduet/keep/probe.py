"""Tiny runs of whichever fedduet is on Python's path: python probe.py REQUEST.json.

Older releases run this file too, so it uses only what all of them have, by its first names.
"""

import gc
import json
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]
ARCHITECTURE = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 48, "layers": 5, "head_width": 24},
    "text_cfg": {"width": 16, "layers": 5, "heads": 2},
}
SMALL = {"lr": 1e-2, "eps": 1e-3, "batch_size": 8, "gate_epochs": 2, "epochs": 1, "dimension": 32}
"""Large steps show a small change. With a large eps, Adam does not magnify mere rounding."""
KEYS: dict[str, dict[str, Any]] = {
    "the paper's optimiser": {"optimisers": "paper", "evaluation": "full", "participation": 0.5},
    "domains": {"datasets": ["./domains.csv"], "evaluation": "matched", "random_crop": True},
    "tasks": {"datasets": ["mtil"], "train_per_class": 2, "test_per_class": 1},
    "templates": {"template": ["a {}.", "{} art"], "class_order": 3, "initial_classes": 4},
}
"""Each method runs under each of these configurations that the earlier code accepts."""
CAPS: tuple[dict[str, Any], ...] = (
    {},
    {"train_per_class": 2, "test_per_class": 1},
    {"train_per_class": 1, "sample": "random"},
)


class Probe:
    def __init__(self, own_methods: list[str], results: Path) -> None:
        self.results = results
        self.config = {"preset": "tiny", "own_methods": own_methods}
        self.refusal = import_module("fedduet.errors").UserError

    def plan(self, keys: Mapping[str, Any]) -> Any:
        config = {**self.config, **keys}
        if "sample" in import_module("fedduet.config").Config.model_fields:
            config.setdefault("sample", "first")  # releases differ in its default
        return import_module("fedduet.plan").Plan(config, self.results)

    def job(self, unit: str, case: Mapping[str, Any]) -> Any:
        plan = self.plan(case.get("keys", {}))
        family, _, name = unit.rpartition(".")
        dataset = plan.listed_datasets[0]
        if family == "sources" or unit == "own":
            return plan.data(name if family else dataset)
        if unit == "inversion":
            job = plan.inversion(dataset, 0)
            return type(job)(data=job.data, weights=job.weights, seed=0, steps=(2,))
        if unit == "pretrain":
            return import_module("fedduet.backbone.jobs").DemoWeights(steps=2)
        method = name if family else "fedduet" if unit in ("anchors", "saved") else "zeroshot"
        fields = type(plan.settings(method)).model_fields
        swept = {n: value for n, value in SMALL.items() if n in fields}
        if "settings" in case:  # those of the earlier code, and any new ones "as before"
            marks = ((n, mark) for n, field in fields.items() for mark in field.metadata)
            swept = {n: mark.value for n, mark in marks if type(mark).__name__ == "AsBefore"}
        row, swept = method + case.get("variant", ""), swept | case.get("settings", {})
        swept |= case.get("swept", {})
        how = {"swept": swept, "pruned": unit == "prune"}
        run = plan.run(row, dataset, case.get("partition", "beta1"), 2, 0, **how)
        if unit == "saved":
            return import_module("fedduet.federation.jobs").Models(run=run)
        return run if family else getattr(run, "weights" if unit in ("fetch", "prune") else unit)

    def cases(self, unit: str) -> dict[str, dict[str, Any]]:
        """By name, those that this code can plan."""
        found: dict[str, dict[str, Any]] = {}
        for name, case in self._cases(unit):
            try:
                job = self.job(unit, case)
            except self.refusal:
                continue
            if unit.startswith("methods."):
                case = {"keys": case.get("keys", {}), "settings": job.settings}
            if case not in found.values():
                found[name] = case
        return found

    def _cases(self, unit: str) -> Iterator[tuple[str, dict[str, Any]]]:
        yield "", {"keys": CAPS[1]} if unit.startswith("sources.digit") else {}
        if unit.startswith("sources.") or unit == "own":
            yield from ((str(keys), {"keys": keys}) for keys in CAPS[1:])
        if unit == "own":
            yield "validation", {"keys": {"validation": 0.3}}
        if unit in ("own", "partition"):
            yield "domains", {"keys": KEYS["domains"], "partition": "sites"}
            yield "iid", {"partition": "iid"}
        if unit.startswith("methods."):
            method = unit.removeprefix("methods.")
            yield from ((name, {"keys": keys}) for name, keys in KEYS.items())
            known = getattr(self.plan({}), "methods", import_module("fedduet.registry"))
            for variant in known.declaration(method).about.variants:
                yield variant, {"variant": f":{variant}"}
            targets = import_module("fedduet.paper.experiments").TARGETS.values()
            for arm in (arm for target in targets for part in target.parts for arm in part.arms):
                if arm.row == method and any(isinstance(v, str) for v in arm.settings.values()):
                    yield arm.variant, {"swept": dict(arm.settings)}

    def identity(self, unit: str) -> str | None:
        """None if this code lacks the unit."""
        try:
            job = self.job("methods.zeroshot" if unit == "library" else unit, {})
        except self.refusal:
            return None
        loop = job.builder, "fedduet.federation.training"
        modules = loop if unit == "library" else job.modules()
        if not hasattr(job, "unit"):  # the first release
            return import_module("fedduet.source_code").fingerprint(*modules)
        return type(job.unit)(modules).identity if unit == "library" else job.unit.identity

    def outcome(self, unit: str, case: Mapping[str, Any]) -> Arrays:
        job = self.job(unit, case)
        if unit.startswith("methods."):
            return self._trained(job)
        path = job.ensure(self.results)
        if path.suffix == ".npz":
            stamp = ("format", "version", "facts")
            return {name: array for name, array in np.load(path).items() if name not in stamp}
        if unit == "features":
            read = import_module("fedduet.backbone.features").read_features
            return {name: read(path, name) for name in json.loads(path.read_bytes())["widths"]}
        if path.name == "open_clip_config.json":
            load = import_module("safetensors.numpy").load_file
            return load(path.with_name("open_clip_model.safetensors")) | {
                "config": path.read_text()
            }
        store = import_module("fedduet.data.store").Store(path)
        facts = {name: getattr(store, name) for name in ("labels", "parts", "is_test", "names")}
        facts |= {name: store.manifest[name] for name in ("classes", "class_order", "stream")}
        pixels = b"".join(store.image(row).tobytes() for row in range(len(store)))
        return facts | {"pixels": np.frombuffer(pixels, np.uint8)}

    def _trained(self, run: Any) -> Arrays:
        train, examples = import_module(run.builder), import_module("fedduet.federation.examples")
        for needed in run.inputs():
            needed.ensure(self.results)
        keyed = run.keyed()["settings"] if hasattr(run, "keyed") else run.settings
        found: Arrays = {"settings in the key": sorted(keyed)}
        with train.Keeper(self.results / "checkpoint.npz") as keeper:
            training = train.Training(run, self.results, keeper)
            federation, images = training.federation, training.images
            for task in training.tasks:
                training.learn(task, 0)
                at = f"after task {task.index + 1}"
                for owner, state in federation.states().items():
                    for name, value in () if owner.startswith("held") else state.items():
                        found[f"{owner}'s {name} {at}"] = value.double().numpy()
                rows = images.store.rows(task.seen, test=True)
                for client in range(len(federation.clients)):
                    batch = next(examples.Examples(images, rows).batches(len(rows)))
                    logits = federation.predictor(client, task.seen)(batch).logits
                    found[f"client {client}'s logits {at}"] = logits.numpy()
            training.write(path := self.results / "run" / "record.json")
        record = json.loads(path.read_bytes())
        for entry in record["exchanges"]:
            at = f"in task {entry['task'] + 1}, {entry['exchange']} {entry['round'] + 1}"
            found[f"traffic {at}"] = [entry["bytes_up"], entry["bytes_down"], *entry["clients"]]
            for client, notes in entry["notes"].items():
                found |= {f"client {client}'s {name} {at}": v for name, v in notes.items()}
        found["counts"] = [list(vars(count).values()) for count in training.evaluator.counts]
        kept = np.load(path.with_name("arrays.npz")).items()
        return found | {name: array for name, array in kept if name not in ("format", "version")}


def write_model(folder: Path) -> None:
    import open_clip
    import safetensors.torch
    import torch

    torch.manual_seed(0)
    weights = open_clip.CLIP(**ARCHITECTURE).state_dict()
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": ARCHITECTURE}))


def main(request: dict[str, Any]) -> None:
    """Without `cases`, it names each unit's identity and cases. With them, it runs them."""
    out = Path(request["out"])
    probe = Probe(request["own_methods"], out / "results")
    if "cases" not in request:
        known = {unit: code for unit in request["units"] if (code := probe.identity(unit))}
        cases = {unit: probe.cases(unit) for unit in known if unit != "library"}
        (out / "units.json").write_text(json.dumps({"identities": known, "cases": cases}))
        return
    (model := out / "model").mkdir()
    write_model(model)
    probe.config["backbone"] = f"local-dir:{model}"
    for unit, cases in request["cases"].items():
        found: Arrays = {}
        for name, case in cases.items():
            try:
                outcome = probe.outcome(unit, case)
            except Exception as error:
                outcome = {"error": f"{type(error).__name__}: {error}"}
            found |= {f"{name}|{key}": value for key, value in outcome.items()}
        np.savez(out / f"{unit}.npz", **found)


if __name__ == "__main__":
    gc.set_threshold(200_000)  # importing torch makes millions of lasting objects
    main(json.loads(Path(sys.argv[1]).read_bytes()))
    gc.freeze()
