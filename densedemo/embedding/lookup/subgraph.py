"""Copies the part of a graph that computes some tensors, so that it can run on other inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from densedemo.arrays import Tensor


@dataclass(frozen=True)
class Subgraph:
    """Some ops of a graph. `inputs` gives the place of each placeholder that they use, by its name."""

    definition: tf.compat.v1.GraphDef
    inputs: dict[str, int]
    outputs: list[str]

    @classmethod
    def between(cls, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> "Subgraph | None":
        """Returns the ops that lead from these placeholders to the outputs.

        It returns None if the outputs also depend on something else, such as a weight or a random number.
        """
        graph = inputs[0].graph
        given = {tensor.op: i for i, tensor in enumerate(inputs)}
        if any(getattr(tensor, "graph", None) is not graph for tensor in outputs):
            return None
        needed = set()
        todo = [tensor.op for tensor in outputs]
        while todo:
            if (op := todo.pop()) in needed:
                continue
            if op.op_def.is_stateful or (op.type == "Placeholder" and op not in given):
                return None
            needed.add(op)
            todo += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        whole = graph.as_graph_def()
        nodes = [op.node_def for op in graph.get_operations() if op in needed]
        definition = type(whole)(node=nodes, library=whole.library, versions=whole.versions)
        used = {inputs[i].name: i for op, i in given.items() if op in needed}
        return cls(definition, used, [tensor.name for tensor in outputs])

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Adds the copy to the graph that is being traced."""
        feeds = {name: inputs[i] for name, i in self.inputs.items()}
        return list(tf.graph_util.import_graph_def(self.definition, feeds, self.outputs))
