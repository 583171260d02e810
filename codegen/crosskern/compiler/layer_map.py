"""Maps the tensors of a source model to where a build stores them, by following them through the passes."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from crosskern.importers import Inputs, Selection
from crosskern.importers.convert import convert_with_tensors
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT64, INT32, Array, DType
from crosskern.ir.evaluate import evaluate_from, node_value, size_values, starting_values, static_value
from crosskern.ir.fixing import fixed, fixed_shape
from crosskern.ir.graph import Node, Source, between
from crosskern.ir.lineage import following
from crosskern.ir.sizes import Symbol, symbols_of
from crosskern.lowering import lower
from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Store
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import Target

_HEAVY = (kinds.Conv, kinds.MatMul, kinds.Pool, kinds.Reduce)


@dataclass(frozen=True)
class Site:
    """Where a tensor is stored: as views of a node, which may hold it as quantised codes, widened or shifted."""

    stored: Node
    views: tuple[Node, ...]  # the one that is applied first comes first
    codes: DType
    shift: int
    decoder: Node | None
    sizes: Mapping[Symbol, int] = field(default_factory=dict)

    def at(self, sizes: Mapping[Symbol, int]) -> "Site":
        """The site in a run with these sizes."""
        return replace(self, sizes=sizes)

    @property
    def is_whole(self) -> bool:
        return not self.views or self.views[-1].size == self.stored.size

    def read(self, stored: Array) -> Array:
        values = self._viewed(stored)
        values = np.asarray(values.astype(INT32) - self.shift if self.shift else values).astype(self.codes, copy=False)
        if not self.decoder:
            return values
        parameters = [static_value(x).reshape(-1)[0] for x in self.decoder.operands[1:]]
        return np.asarray(node_value(self.decoder, [values, *parameters]))

    def written(self, stored: Array, values: Array) -> Array:
        """Returns the stored node's values with the tensor's replaced by these."""
        if not self.views:
            return self.encoded(values).astype(stored.dtype, copy=False)
        flat = stored.flatten()
        flat[self.positions] = self.encoded(values)
        return flat.reshape(stored.shape)

    @property
    def positions(self) -> Array:
        """Where each of the tensor's values is in the flattened node."""
        shape = fixed_shape(self.stored.shape, self.sizes)
        return self._viewed(np.arange(math.prod(shape)).reshape(shape))

    def encoded(self, values: Array) -> Array:
        """What is stored for these values of the tensor."""
        if self.decoder and isinstance(kind := self.decoder.kind, kinds.Dequantize):
            steps = np.rint(np.nan_to_num(values.astype(FLOAT64) / kind.scale.item()))
            values = np.clip(steps + kind.zero_point.item(), *kind.span)
        return np.asarray(values.astype(INT32) + self.shift if self.shift else values)

    def _viewed(self, array: Array) -> Array:
        for view in self.views:
            array = np.asarray(node_value(fixed(view, self.sizes), [array]))
        return array


@dataclass(frozen=True)
class Tensor:
    """A result of a layer that depends on the model's inputs or state."""

    name: str
    layer: Source
    node: Node  # in the graph as it was imported


class LayerMap:
    """Plans the model again. That is deterministic, so the map fits any build with this target and options."""

    def __init__(self, selection: Selection, pins: Inputs, target: Target, options: Options) -> None:
        self.selection, self._pins, self.is_resumed = selection, pins, False
        self.graph, nodes = convert_with_tensors(selection, pins)
        used = {*selection.outputs, *selection.updates.values(), *(x for y in selection.layers for x in y.inputs)}
        self.tensors = {
            name: Tensor(name, Source(layer.name, layer.op, layer.outputs[0]), nodes[name])
            for layer in selection.layers
            for name in layer.outputs
            if name in used and name in nodes and name not in (*selection.inputs, *selection.updates)
            if nodes[name].size and not nodes[name].is_static
        }
        with following({name: tensor.node for name, tensor in self.tensors.items()}) as lineage:
            self.plan = lower(optimise(self.graph, options), target, options)
        self.first_store: dict[Node, Store] = {}
        self.reads: dict[Store, list[Node]] = {}  # the stored nodes that it is computed from
        self.layers: dict[Store, list[Source]] = {}  # those that its steps work for, the main one first
        self._order = {tensor.layer: n for n, tensor in enumerate(self.tensors.values())}
        self._working: dict[Source, list[Store]] = defaultdict(list)
        for store in self.plan.stores:
            self._add(store)
        self._ends = [store.steps.stop for store in self.plan.stores]
        self._recodings: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        for codes, recoded, shift in lineage.recodings:
            if recoded is not codes:
                self._recodings[codes].append((recoded, shift))
        self._forms = lineage.forms
        sites = {name: self.sites_among(name, self.first_store) for name in self._forms}
        self.sites = {name: found[0] for name, found in sites.items() if found}  # the last copy of each stored tensor
        self.homes: dict[str, Site] = {}  # where each first appears
        self.owners: set[str] = set()  # the tensors that come first at their homes, and can be replaced there
        taken = {node for node in self.first_store if isinstance(node.kind, kinds.Input)}
        for name in self.sites:
            free = [site for site in sites[name] if site.stored not in taken]
            self.homes[name] = home = free[-1] if free else self.sites[name]
            if free:
                self.owners.add(name)
                taken.update(site.stored for site in free if home.is_whole)

    def on(self, target: Target, options: Options) -> "LayerMap":
        layers = LayerMap(self.selection, self._pins, target, options)
        return layers.resumed([state.initial for state in self.graph.states]) if self.is_resumed else layers

    def resumed(self, state: Sequence[Array]) -> "LayerMap":
        """The map of a run that starts with these values of the graph's states, and not from a reset."""
        layers = copy(self)
        layers.graph, layers.is_resumed = self.graph.resumed(state), True
        return layers

    def sites_among(self, name: str, nodes: Container[Node]) -> list[Site]:
        """Finds which of these nodes hold a tensor's values, the latest first."""
        form = self._forms[name]
        return list(self._sites(Site(form, (), form.dtype, 0, None), nodes))

    def address(self, buffer: Buffer, element: int) -> tuple[int, int]:
        return self.plan.address(buffer, element, len(self.graph.inputs), len(self.graph.outputs))

    def store_of(self, step: int) -> Store:
        return self.plan.stores[bisect_right(self._ends, step)]

    def main_layer(self, store: Store) -> Source:
        """Names the layer that a store works for. An input or a state counts for the first layer that reads it."""
        readers = (later for later in self.plan.stores if store.node in self.reads[later])
        return next((self.layers[s][0] for s in chain([store], readers) if self.layers[s]), Source("", "", ""))

    def layer_of(self, node: Node) -> Source | None:
        return next((source for source in node.sources if source in self._order), None)

    def in_order(self, layers: Iterable[Source]) -> list[Source]:
        return sorted(layers, key=self._order.__getitem__)

    def step_of(self, tensor: Tensor) -> tuple[int | None, list[Source]]:
        """The step that completes a tensor or, if none stores it, does its layer's work; and that step's layers."""
        if site := self.sites.get(tensor.name):
            store = self.first_store[site.stored]
            is_own = tensor.layer in self.layers[store] or not site.views
            return (store.steps[-1], self.layers[store]) if store.steps and is_own else (None, [])
        stores = self._working.get(tensor.layer, [])
        main = [store for store in stores if self.layers[store][0] == tensor.layer]
        return next(((store.steps[-1], self.layers[store]) for store in main[::-1] + stores), (None, []))

    def start(self, inputs: Sequence[Array]) -> dict[Node, Array]:
        return starting_values(self.graph, inputs)

    def starting_sizes(self, inputs: Sequence[Array]) -> dict[Symbol, int]:
        """The dimensions of the inputs and the states."""
        start = self.start(inputs)
        return size_values(symbols_of(extent for node in start for extent in node.shape), start)

    def sizes(self, inputs: Sequence[Array], values: Mapping[str, Array]) -> dict[Symbol, int]:
        """Also the lengths that go with these values of the tensors."""
        return size_values((x for x in self.graph.symbols if not x.loops), self.known(inputs, values))

    def known(self, inputs: Sequence[Array], values: Mapping[str, Array]) -> dict[Node, Array]:
        return {self.tensors[name].node: value for name, value in values.items()} | self.start(inputs)

    def observed(self, stored: Mapping[Node, Array], sizes: Mapping[Symbol, int]) -> dict[str, Array]:
        sites = ((name, site) for name, site in self.sites.items() if site.stored in stored)
        return {name: site.at(sizes).read(stored[site.stored]) for name, site in sites}

    def completed(self, inputs: list[Array], values: Mapping[str, Array], names: Iterable[str]) -> dict[str, Array]:
        """Adds the named tensors to the values. NumPy computes them from the nearest that are known."""
        missing = [name for name in names if name not in values]
        found = evaluate_from(self.known(inputs, values), [self.tensors[name].node for name in missing])
        return {**values, **dict(zip(missing, found, strict=True))}

    def _add(self, store: Store) -> None:
        is_looped = isinstance(store.node.kind, kinds.Loop | kinds.Result)
        nodes = [store.node] if is_looped else [x for x in between(store.node, self.first_store) if not x.is_static]
        self.reads[store] = [x for x in nodes if x in self.first_store]
        own = [x for x in nodes if x not in self.first_store] or nodes
        heavy = [source for x in own if isinstance(x.kind, _HEAVY) for source in x.sources[:1]]
        moving = {source for x in own if isinstance(x.kind, kinds.View) for source in x.sources}
        moving -= {source for x in own if not isinstance(x.kind, kinds.View) for source in x.sources}
        self.layers[store] = sorted(
            {source for x in own for source in x.sources if source in self._order},
            key=lambda s: (s not in heavy, s in moving, "dequantize" in s.op.lower(), self._order[s]),
        )
        for node in filter(None, (store.node, store.becomes)):
            self.first_store.setdefault(node, store)
        for layer in self.layers[store] if store.steps else ():
            self._working[layer].append(store)

    def _sites(self, site: Site, nodes: Container[Node]) -> Iterator[Site]:
        """Goes back from a tensor's node through all that keeps its values, to each of the nodes."""
        node, kind = site.stored, site.stored.kind
        if node in nodes:
            yield site
        if isinstance(kind, kinds.View):
            yield from self._sites(replace(site, stored=node.operands[0], views=(node, *site.views)), nodes)
        elif isinstance(kind, kinds.Dequantize) and not site.decoder and kind.scale.size == kind.zero_point.size == 1:
            codes = node.operands[0]
            if codes.shape == node.shape and 0 < abs(kind.scale.item()) < np.inf:
                yield from self._sites(replace(site, stored=codes, codes=codes.dtype, decoder=node), nodes)
        elif node not in nodes:
            for recoded, shift in self._recodings.get(node, ()):
                if recoded in nodes:
                    yield replace(site, stored=recoded, shift=shift)
