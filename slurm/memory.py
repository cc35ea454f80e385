"""Whether a job gets enough memory on its nodes.

The script asks for none unless the user does: some sites forbid --mem, and those that do not schedule memory refuse it.
"""

import math
import os
import re

from polyenc_core.console import format_bytes, warn
from slurm import client
from slurm.site import Site, option_name

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_HEADROOM = 1.25


def _default_bytes(site: Site) -> float:
    """What a job gets on each node without asking. A partition's default comes before the cluster's."""
    name = site.partition or os.environ.get("SBATCH_PARTITION")
    wanted = f"PartitionName={name.partition(',')[0]} " if name else " Default=YES "
    try:
        partition = next((line for line in client.show("partition").splitlines() if wanted in line), "")
        cluster = client.show("config")
    except client.Refusal:  # A dry run works without Slurm.
        return math.inf
    if "OverSubscribe=EXCLUSIVE" in partition:
        return math.inf
    counts = {"GPU": site.gpus, "CPU": site.task_cpus * site.tasks_per_node, "Node": 1}
    for settings in (partition, cluster):
        for unit, count in counts.items():
            if count and (megabytes := re.search(rf"DefMemPer{unit} *= *([1-9]\d*)", settings)):
                return int(megabytes[1]) * _UNITS["M"] * count
    return math.inf


def _given_bytes(site: Site) -> float:
    if site.mem:
        number, unit = site.mem.upper().rstrip("KMGT"), site.mem[-1].upper()
        return int(number) * _UNITS.get(unit, _UNITS["M"]) or math.inf  # 0 asks for all that a node has.
    asks_otherwise = {"mem-per-cpu", "mem-per-gpu", "exclusive"} & set(map(option_name, site.sbatch))
    if asks_otherwise or any(name.startswith("SBATCH_MEM_PER_") for name in os.environ):
        return math.inf
    return _default_bytes(site)


def warn_if_short_of_memory(site: Site, node_bytes: float) -> None:
    if (given := _given_bytes(site)) < node_bytes:
        source = f"--mem {site.mem}" if site.mem else "the site's default"
        gigabytes = math.ceil(_HEADROOM * node_bytes / _UNITS["G"])
        warn(
            f"The job needs about {format_bytes(node_bytes)} of memory on each node, and {source} gives it "
            f"{format_bytes(given)}, so Slurm may kill it. Give --mem {gigabytes}G."
        )
