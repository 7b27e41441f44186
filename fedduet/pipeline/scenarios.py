"""From the configuration to a run's scenario. What cannot work is refused here, before any job."""

from typing import Any

from fedduet.config import Config, validated
from fedduet.core.errors import UserError
from fedduet.data.jobs import SITES, Data, Partition, class_count, concentration
from fedduet.data.schedules import JOINT, RECORDED, clients_at
from fedduet.data.source import source_of
from fedduet.data.splits import check_count
from fedduet.data.stream import class_incremental, reordered


def planned(
    config: Config,
    data: Data,
    scheme: str,
    tasks: int,
    seed: int,
    clients: int | None = None,
    is_joint: bool = False,
) -> Partition:
    origin = source_of(data)
    if origin.parts and tasks > len(origin.parts):
        raise UserError(f"tasks: {data.name} has {len(origin.parts)} tasks, not {tasks}.")
    clients = clients or config.clients
    if scheme == SITES:
        if not (data.own and data.own.sites):
            raise UserError(f"partitions: {SITES} needs a client column, and {data.name} has none.")
        clients = data.own.sites
    fields: dict[str, Any] = {"data": data, "tasks": tasks, "seed": seed}
    if origin.stream == "class" and not data.has_steps:
        fields |= {"class_order": config.class_order, "initial_classes": config.initial_classes}
    if is_joint:
        if config.stop_after_task or config.stop_after_round:
            raise UserError("a joint row learns all tasks at once, so its runs cannot stop early.")
        fields |= {"scheme": "iid", "clients": 1, "schedule": JOINT}
    else:
        fields |= {"scheme": scheme, "clients": clients}
        fields["schedule"] = RECORDED if data.has_steps else config.schedule
        fields["capped"] = config.protocol == "authors" and bool(concentration(scheme))
        if config.schedule != "together":
            _check_schedule(config.schedule, data, scheme, tasks, clients)
    partition = validated(Partition, fields, "run")
    _check_tasks(partition)
    return partition


def _check_schedule(schedule: str, data: Data, scheme: str, tasks: int, clients: int) -> None:
    stream = source_of(data).stream
    if stream != "class":
        fault = f"is for streams of classes, and {data.name} is {stream}-incremental"
    elif data.has_steps:
        fault = f"cannot apply, since {data.name} has a column of steps"
    elif min(tasks, clients) < 2:
        fault = "needs at least two tasks and two clients"
    elif schedule == "joining" and scheme == SITES:
        fault = "cannot move images between sites. Give the dataset a column of steps"
    else:
        return
    raise UserError(f"schedule: {schedule} {fault}.")


def _check_tasks(job: Partition) -> None:
    """A wrong order, too many tasks, or a number of classes that cannot be held."""
    origin, count = source_of(job.data), class_count(job.scheme)
    if job.data.has_steps:
        if count:
            raise UserError(f"partitions: {job.scheme} cannot apply to a column of steps.")
        return
    sizes = [origin.size.classes] * job.tasks if origin.stream == "domain" else []
    if origin.stream == "class":
        order = reordered(origin.class_order or range(origin.size.classes), job.class_order)
        sizes = [len(t.classes) for t in class_incremental(order, job.tasks, job.initial_classes)]
    if not count:
        return
    if origin.stream == "task":
        raise UserError(f"partitions: {job.scheme} is for streams of classes or of domains.")
    for task, size in enumerate(sizes):
        check_count(count, size, clients_at(job.schedule, task, job.tasks, job.clients))
