"""Questions about traced graphs."""

import functools

from tensorflow.python.framework import kernels

COLLECTIVES = ("Horovod", "Collective", "PyFunc", "DenseDemoNccl")  # MPI is called from Python
# The runtime resolves these itself; the ops inside them are checked.
CALLS = {"If", "StatelessIf", "PartitionedCall", "StatefulPartitionedCall"}


def nodes(graph):
    definition = graph.as_graph_def()
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


@functools.cache
def kernels_of(op_type):
    return kernels.get_registered_kernels_for_op(op_type).kernel


def has_gpu_kernel(node):
    def fits(constraint):
        value = node.attr[constraint.name]
        types = value.list.type if value.HasField("list") else [value.type]
        return all(dtype in constraint.allowed_values.list.type for dtype in types)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(fits, kernel.constraint))
        for kernel in kernels_of(node.op)
    )


def host_only_ops(graph):
    return sorted({n.op for n in nodes(graph) if n.op not in CALLS and not has_gpu_kernel(n)})


def ancestors(op):
    seen, todo = set(), [op]
    while todo:
        current = todo.pop()
        parents = {*(tensor.op for tensor in current.inputs), *current.control_inputs} - seen
        seen |= parents
        todo += parents
    return seen


def collective_ops(graph):
    return [op for op in graph.get_operations() if op.type.startswith(COLLECTIVES)]


def collectives(graph):
    """Their types in traced order, and whether each waits for the one before."""
    ops = collective_ops(graph)
    chained = all(ops[i] in ancestors(ops[i + 1]) for i in range(len(ops) - 1))
    return [op.type for op in ops], chained


def are_in_order(graph, together):
    """Whether each collective waits for all before it, but the last few, which have names of their own."""
    ops = collective_ops(graph)
    names = {op.name.rpartition("/")[2] for op in ops[-together:]}
    waits = (set(ops[:-together][:i]) <= ancestors(op) for i, op in enumerate(ops))
    return len(names) == together and all(waits)


def critical_path(graph):
    """The most collectives of which each waits for the one before."""
    depths, ops = {}, collective_ops(graph)
    for op in ops:
        depths[op] = 1 + max((depths.get(other, 0) for other in ancestors(op)), default=0)
    return max(depths.values(), default=0)


def sources_of_index_keys(graph):
    """For each use of a host-side key index, the op that its keys are a selection or reordering of."""
    selections = {"GatherV2", "Identity", "Reshape", "SplitV", "Bitcast", "EnsureShape"}
    sources = []
    for op in graph.get_operations():
        if op.type.startswith("LookupTable"):
            source = op.inputs[1].op
            while source.type in selections:
                source = source.inputs[0].op
            sources.append(source.type)
    return sources


def collective_types(graph):
    """The types that cross between workers."""
    ops = collective_ops(graph)
    return sorted({op.inputs[0].dtype.name for op in ops if op.inputs})


def devices_of_row_ops(graph):
    """Where the ops that read or step rows were placed, by their type."""
    kinds = (
        "ResourceGather",
        "ResourceScatter",
        "DenseDemoLookup",
        "DenseDemoInsertMissing",
        "DenseDemoUpdate",
    )
    return sorted(
        {n.device.rpartition("device:")[2] for n in nodes(graph) if n.op.startswith(kinds)}
    )
