"""Finds a model's layers, and notes before each pass how they are hooked, compiled and sharded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from centrifuge._runtime import private
from centrifuge._runtime.private import children_of, modules_of
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._training.layers import checkpoints, parallelism
from centrifuge._training.layers.noise import NoiseSetting, all_noise_settings
from centrifuge._training.layers.unit import Unit, unit_of
from centrifuge._training.packing import hooks
from centrifuge._training.provenance import first_unknown

LayerClasses = type[nn.Module] | tuple[type[nn.Module], ...]


class FoundLayer(NamedTuple):
    path: str
    chain: list[nn.Module]  # the wrappers around it from a compiled one inwards, and then the layer


def _is_another_model(child: nn.Module, parent: nn.Module) -> bool:
    """Whether the child has a config of its own, as a vision tower inside a decoder has."""
    theirs = vars(child).get("config")
    ours = vars(parent).get("config")
    return theirs is not None and ours is not None and theirs is not ours and hasattr(parent, "embed_tokens")


def _is_compiled(module: nn.Module) -> bool:
    call = vars(module).get(private.CALL)
    if isinstance(call, Unit):
        call = call.compiled
    return call is not None or private.is_compiled_wrapper(module)


def find_layers(module: nn.Module, classes: LayerClasses, prefix: str = "") -> Iterator[FoundLayer]:
    for name, child in module.named_children():
        chain = [child]
        while not isinstance(chain[-1], classes) and checkpoints.is_wrapper(chain[-1]):
            chain += chain[-1].children()
        if isinstance(chain[-1], classes):
            start = next((i for i, each in enumerate(chain) if _is_compiled(each)), -1)
            yield FoundLayer(f"{prefix}{name}", chain[start:])
        elif not _is_another_model(child, module):
            yield from find_layers(child, classes, f"{prefix}{name}.")


def _may_follow_layers(module: nn.Module) -> bool:
    return not children_of(module) and bool(private.parameters_of(module)) and not isinstance(module, nn.Embedding)


@dataclass(frozen=True, eq=False)
class Structure:
    """A backbone's modules, by their roles. It holds until a module is added, replaced or compiled."""

    name: str  # of the model's class
    config: Any  # of the decoder, in a transformers model; else None
    modules: list[nn.Module]  # all, with the backbone first
    decoder: nn.Module  # the backbone, or the module in it that holds the layers, beside a tower
    layers: list[Unit]
    outside: list[nn.Module]  # the decoder's modules that are in no layer
    final_norms: list[Unit]  # those of them that may be the final norm: they have weights, and no children
    checkpoints: list[nn.Module]  # PyTorch's wrappers, in and around the layers
    noise: list[NoiseSetting]


@dataclass(frozen=True)
class Survey:
    """The model as it is at the start of one pass."""

    structure: Structure
    hooked: frozenset[nn.Module]  # the decoder's modules that have a user's hook
    compiled: frozenset[Unit]  # the layers that run compiled
    makes_leaves: bool  # a hook lets the output of a frozen embedding require a gradient
    has_unknown_code_outside: bool  # code from no library that we have read runs outside the layers
    gathers_at_each_call: bool  # modules of the decoder gather their weights, as under ZeRO-3 and FSDP1
    gathers_in_layers: bool  # modules inside the layers do so
    uncheckpointed_layers: int  # how many keep their activations for the backward

    def hooked_inside(self, unit: Unit) -> nn.Module | None:
        if not self.hooked:
            return None
        return next((module for module in unit.modules[1:] if module in self.hooked), None)

    def is_hooked(self, unit: Unit) -> bool:
        return not self.hooked.isdisjoint(unit.chain)


class Surveyor:
    """Keeps a unit on each of the decoder's layers. PEFT and others replace modules after `patch`."""

    def __init__(
        self, model: nn.Module, backbone: nn.Module, decoder: nn.Module, classes: LayerClasses, config: Any
    ) -> None:
        self._model = model
        self._backbone = backbone
        self._decoder = decoder
        self._classes = classes
        self._config = config
        self._wrappers: list[nn.Module] = []  # which, once compiled, become part of a layer's unit
        self._are_compiled: list[bool] = []
        self.structure = self._new_structure(modules_of(backbone), [])

    def _layer_units(self, before: list[Unit]) -> list[Unit]:
        prefix = next(name for name, module in self._model.named_modules() if module is self._decoder)
        found = {each.chain[-1]: each for each in find_layers(self._decoder, self._classes, prefix and f"{prefix}.")}
        kept = {unit.module: unit for unit in before if unit.module in found and unit.chain == found[unit.module].chain}
        for unit in before:
            if unit.module not in kept:
                unit.remove()
        units = [kept.get(layer) or Unit(chain, path) for layer, (path, chain) in found.items()]
        for unit in units:
            unit.modules = modules_of(unit.module)
            unit.install()
        return units

    def _new_structure(self, modules: list[nn.Module], layers_before: list[Unit]) -> Structure:
        layers = self._layer_units(layers_before)
        outermost = {unit.chain[0] for unit in layers}
        outside = [self._decoder]
        for module in outside:
            outside += (x for x in children_of(module).values() if x is not None and x not in outermost)
        del outside[0]
        self._wrappers = [module for module in modules if checkpoints.is_wrapper(module)]
        self._are_compiled = [*map(_is_compiled, self._wrappers)]
        configs = [] if self._config is None else [self._config]
        return Structure(
            name=type(self._model).__name__,
            config=self._config,
            modules=modules,
            decoder=self._decoder,
            layers=layers,
            outside=outside,
            final_norms=[unit_of(module, "a module") for module in outside if _may_follow_layers(module)],
            checkpoints=checkpoints.wrappers_among(modules_of(self._decoder)),
            noise=all_noise_settings([*modules, *configs]),
        )

    def refresh(self) -> Structure:
        modules = modules_of(self._backbone)
        if modules != self.structure.modules or self._are_compiled != [*map(_is_compiled, self._wrappers)]:
            self.structure = self._new_structure(modules, self.structure.layers)
        for unit in (*self.structure.layers, *self.structure.final_norms):
            unit.install()  # `Module.compile` takes its place
        return self.structure

    def survey(self, compiles_all: bool) -> Survey:
        structure = self.refresh()
        hooked: list[nn.Module] = []
        makes_leaves = False
        if private.have_hooks(structure.modules[1:]):
            in_layers = [module for unit in structure.layers for module in (*unit.chain[:-1], *unit.modules)]
            hooked = hooks.all_hooked([*structure.outside, *in_layers])
            makes_leaves = any(hooks.makes_a_leaf(x) for module in structure.outside for x in private.hooks_of(module))
        gathers = has_other_ranks() and parallelism.gathers_at_each_call(modules_of(self._decoder))
        return Survey(
            structure,
            hooked=frozenset(hooked),
            compiled=frozenset(unit for unit in structure.layers if compiles_all or unit.is_compiled),
            makes_leaves=makes_leaves,
            has_unknown_code_outside=first_unknown([self._model, self._decoder, *structure.outside]) is not None,
            gathers_at_each_call=gathers,
            gathers_in_layers=gathers and any(parallelism.gathers_at_each_call(x.modules) for x in structure.layers),
            uncheckpointed_layers=self._uncheckpointed_layers(structure),
        )

    @staticmethod
    def _uncheckpointed_layers(structure: Structure) -> int:
        if structure.checkpoints:
            around_layers = {*structure.outside, *(module for unit in structure.layers for module in unit.chain)}
            if not around_layers.isdisjoint(structure.checkpoints):
                return 0
        return sum(not checkpoints.has_flag(unit.module) for unit in structure.layers)
