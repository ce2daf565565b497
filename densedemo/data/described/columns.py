"""From the arrays that described samples are stored in to their columns by name."""

from typing import Any

from densedemo.data.description import Description
from densedemo.data.names import GROUP
from densedemo.data.samples import Samples


def inputs_by_name(samples: Samples, description: Description) -> dict[str, Any]:
    """Keys `[samples]`, lists as Bags, numbers `[samples, 1]`, and the groups if there are any."""
    columns = {f.name: samples["keys"][:, i, 0] for i, f in enumerate(description.singles)}
    columns |= {f.name: samples[f"list_{i}"] for i, f in enumerate(description.lists)}
    columns |= {n.name: samples["floats"][:, i : i + 1] for i, n in enumerate(description.numbers)}
    return columns | ({GROUP: samples["groups"]} if description.group else {})


def labels_by_name(samples: Samples, description: Description) -> dict[str, Any]:
    """Each is `[samples, 1]`."""
    return {each.name: samples["labels"][:, i : i + 1] for i, each in enumerate(description.labels)}
