"""Reads a suite's model, and selects the inputs and outputs that its cases are for."""

from dataclasses import replace

from crosskern.importers import Model, Selection, read_model, select
from crosskern.importers.steps import quantisation_step
from crosskern.options.sizing import FIXED, Sizing
from crosskern.plugins import Plugin
from crosskern.suites.fitting import declarations
from crosskern.suites.rules import Tensors
from crosskern.suites.suite import Suite


def select_model(
    suite: Suite, model: Model | None = None, sizing: Sizing = FIXED, plugin: Plugin | None = None
) -> Selection:
    """`sizing` overrides the suite's own. If suite.toml lists every input, the files follow its order."""
    settings = suite.settings
    sizing = Sizing(settings.dims, settings.state, settings.shapes).overridden(vars(sizing))
    selection = select(model or read_model(suite.model, plugin), settings.inputs, settings.outputs, sizing)
    listed = tuple(name for name in map(selection.model.full_name, settings.inputs) if name not in selection.state)
    return replace(selection, inputs=listed) if len(listed) == len(selection.inputs) else selection


def tensors_of(selection: Selection) -> Tensors:
    model, outputs = selection.model, selection.outputs
    steps = {name: quantisation_step(model, name) for name in outputs}
    declared = [model.declared.get(name) for name in selection.inputs]
    is_static = all(d and d.shape is not None and all(isinstance(extent, int) for extent in d.shape) for d in declared)
    names = selection.inputs, outputs, range(len(outputs)), model.full_name
    return Tensors(*names, steps, is_static, declarations(selection), bool(selection.updates))
