"""Divides a quantised model into what users see as its layers."""

from collections import defaultdict
from collections.abc import Container, Sequence

from crosskern.evaluation.noise.encodings import is_dequantiser, is_quantiser, varying
from crosskern.evaluation.noise.network import Network, is_product
from crosskern.importers.model import Layer
from crosskern.ir import kinds
from crosskern.ir.dtypes import INT32
from crosskern.ir.graph import Node


def layer_ends(network: Network) -> dict[Node, str]:
    """The tensors at which a layer's work is complete, with their names, in order.

    So a convolution ends after the activation and the quantiser that follow it, and nothing ends at a reshape.
    """
    tensors, found = network.tensors, dict[Node, str]()
    readers: dict[str, list[Layer]] = defaultdict(list)
    to_quantiser: set[Layer] = set()  # quantisers, and the simple layers on the way to one
    for layer in reversed(network.selection.layers):
        results = [name for name in layer.outputs if name in tensors and tensors[name] in network.places]
        if not results:
            continue
        operands, nodes = varying(layer, tensors), own_nodes(network, layer)
        unfinished = [x for x in results if readers[x] and to_quantiser.issuperset(readers[x])]
        unfinished = [x for x in unfinished if tensors[x] not in network.encodings]
        is_simple = len(operands) == 1 and not any(map(is_product, nodes))
        if is_quantiser(layer, tensors) or (is_simple and unfinished == results):
            to_quantiser.add(layer)
        is_exact = is_dequantiser(layer) and (len(operands) > 1 or operands[0] in network.encodings)
        if not (is_exact or _only_move(nodes) or _only_casts_sums(nodes)):
            complete = (x for x in results if x not in unfinished and tensors[x].rank)  # a scalar is a scale
            found |= {tensors[x]: x for x in complete if network.is_real(tensors[x])}
        for name in layer.inputs:
            readers[name].append(layer)
    ends = {*found, *network.inputs}
    return {node: name for node, name in reversed(found.items()) if not _keeps_codes(network, node, ends)}


def _keeps_codes(network: Network, node: Node, ends: Container[Node]) -> bool:
    """Whether it only moves codes, by way of floats, as a reshape does in a QDQ model."""
    starts, nodes = network.behind(node, ends)
    is_shared = node in network.encodings and [*map(network.encodings.get, starts)] == [network.encodings[node]]
    return is_shared and not working_layers(network, nodes)


def _only_casts_sums(nodes: Sequence[Node]) -> bool:
    unary = (x for x in nodes if isinstance(x.kind, kinds.Elementwise | kinds.View) and len(x.operands) == 1)
    return sum(x.operands[0].dtype == INT32 for x in unary) == len(nodes) and nodes[-1].dtype.kind == "f"


def own_nodes(network: Network, layer: Layer) -> list[Node]:
    """The nodes that a layer adds to its operands."""
    operands = set(varying(layer, network.tensors))
    results = (network.tensors[name] for name in layer.outputs if name in network.tensors)
    return [node for result in results if result not in operands for node in network.behind(result, operands)[1]]


def working_layers(network: Network, nodes: Sequence[Node]) -> list[Layer]:
    """The layers that compute something among these nodes, without quantisers and moves, the main one first."""
    main = network.layers_of(filter(is_product, nodes))
    computing = network.layers_of(
        node
        for node in nodes
        if node.rank and network.is_real(node) and not (_only_move([node]) or _only_casts_sums([node]))
    )
    return [
        layer
        for layer in dict.fromkeys([*main, *computing])
        if layer in main or not (is_dequantiser(layer) or "quant" in layer.op.lower())
    ]


def _only_move(nodes: Sequence[Node]) -> bool:
    return all(isinstance(node.kind, kinds.View | kinds.Pad) for node in nodes)
