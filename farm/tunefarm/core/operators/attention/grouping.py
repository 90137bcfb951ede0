"""Sees through the copies of keys and values that a model makes for grouped heads."""

from tunefarm.core.graph.nodes import RESHAPES, Node


def before_repeat(node: Node) -> tuple[Node, list[Node]] | None:
    """The tensor of which this repeats each head a few times in a row, and the nodes that do so."""
    path = _through_copies(node)
    if path[-1].op == "reshape":
        path += _through_copies(path[-1].inputs[0])
    if (expanded := path[-1]).op != "expand" or len(node.sizes) != 4:
        return None
    batch, heads, *rest = node.sizes
    groups = expanded.sizes[1] if len(expanded.sizes) == 5 else 1
    forms = {(batch, groups, heads // groups, *rest): (batch, groups, 1, *rest), node.sizes: (batch, 1, *rest)}
    source = expanded.inputs[0]
    if forms.get(expanded.sizes) != source.sizes:
        return None
    while source.sizes != (batch, groups, *rest):
        if source.op not in RESHAPES:
            return None
        path.append(source)
        source = source.inputs[0]
    return source, path


def before_transpose(keys: Node) -> tuple[Node, list[Node], float] | None:
    """Undoes the transpose of keys. Returns them as they were, the nodes between, and any factor of theirs."""
    path, factor = [keys], 1.0
    while path[-1].op == "identity" or path[-1].scaling():
        before, own = path[-1].scaling() or (path[-1].inputs[0], 1.0)
        path, factor = [*path, before], factor * own
    last = path[-1]
    return (
        (last.inputs[0], path, factor) if last.op == "transpose" and last.attributes["order"] == (0, 1, 3, 2) else None
    )


def _through_copies(node: Node) -> list[Node]:
    path = [node]
    while path[-1].op == "identity":
        path.append(path[-1].inputs[0])
    return path
