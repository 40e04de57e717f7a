"""The one record of a model's tensors: their structural names, and the part of each that this rank holds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.config.axes import replicating
from ppfleetx.distributed import fleet_pipeline_layer, half_weights, placement, topology
from ppfleetx.distributed.rng import derive_seed
from ppfleetx.distributed.slices import ArraySource, Shape, Slicing, TensorSource
from ppfleetx.errors import ModuleError

SHARDED = frozenset(["sharding"])
_Place = tuple[dict[str, paddle.Tensor], str]


@dataclass(frozen=True)
class Held:
    """A tensor that this rank holds: a weight or buffer, or the part of a weight that its optimizer updates."""

    name: str
    tensor: paddle.Tensor
    slicing: Slicing
    primary: bool
    """True on exactly one of the ranks that hold these elements. That rank saves them and counts them in a norm."""


@dataclass(eq=False)
class Entry:
    """A parameter or a persistent buffer. The first broadcast, its reductions and `Held.primary` follow from this."""

    name: str
    slicing: Slicing
    split: frozenset[str]
    """The axes whose ranks hold different parts of it. Sharding is not recorded here, but by its executor."""
    stages: tuple[int, ...]
    """The pipeline stages that hold it."""
    places: list[_Place] = field(repr=False)
    """Every layer's table in which it is registered. A tied weight has several."""
    original: paddle.Tensor = field(repr=False)
    """The tensor as the module built it."""
    partial: frozenset[str] = frozenset()
    """Axes that replicate it and its loss, but whose ranks each find only a term of its gradient."""
    filled: bool = False

    @property
    def tensor(self) -> paddle.Tensor:
        # Looked up each time, because a layer may assign a new tensor to a buffer.
        table, key = self.places[0]
        return table[key]

    @property
    def trainable(self) -> bool:
        return isinstance(self.tensor, private.Parameter) and self.tensor.trainable

    @property
    def replicated(self) -> list[str]:
        """The axes whose ranks all hold the same values."""
        return replicating(self.split)


class ModelState:
    """Names a module's tensors, and fills this rank's parts from `source` or from their initialisers.

    Names are those within `module.model`. Tensors elsewhere in the module begin with `module:`, and `loose`
    parameters, which only an optimizer knows, with `loose:`. All ranks must construct it together.
    """

    def __init__(
        self, module: nn.Layer, seed: int, source: TensorSource | None = None, loose: Iterable[paddle.Tensor] = ()
    ) -> None:
        self._seed = seed
        self._source = source
        self._dealt: dict[int, dict[str, int]] = {}
        job = topology.current()
        fleet_pipeline_layer.prepare(module)
        self._by_identity: dict[int, Entry] = {}
        for name, place in _places(module, loose):
            tensor = place[0][place[1]]
            if id(tensor) in self._by_identity:
                self._by_identity[id(tensor)].places.append(place)
            else:
                self._by_identity[id(tensor)] = _describe(name, place, job)
        self.entries: dict[str, Entry] = {entry.name: entry for entry in self._by_identity.values()}
        given = {name for name, entry in self.entries.items() if _was_given_values(entry.original)}
        self._in_source = set(source.shapes()) - given if source is not None else set()
        self.shapes: dict[str, Shape] = self._find_whole_model(job)
        self._agree_on_built_values(job, staged=fleet_pipeline_layer.is_staged(getattr(module, "model", None)))

    def entry_of(self, tensor: paddle.Tensor) -> Entry:
        """The entry of a live tensor, or of the one that it replaced."""
        return self._by_identity[id(tensor)]

    def knows(self, tensor: paddle.Tensor) -> bool:
        return id(tensor) in self._by_identity

    def replace(self, old: paddle.Tensor, new: paddle.Tensor, slicing: Slicing, *axes: str) -> None:
        """Split a weight over `axes`: put `new`, which will hold `slicing` of it, wherever `old` is registered."""
        entry = self.entry_of(old)
        # Optimizers know a parameter by these.
        new.name, new.stop_gradient = old.name, old.stop_gradient
        for attribute in ("optimize_attr", "regularizer", "need_clip"):
            setattr(new, attribute, getattr(old, attribute))
        for table, key in entry.places:
            table[key] = new
        entry.slicing, entry.split, entry.filled = slicing, entry.split | set(axes), False
        self._by_identity[id(new)] = entry

    def keep_on_stages(self, name: str, stages: Iterable[int]) -> None:
        entry = self.entries[name]
        entry.stages = tuple(sorted(set(stages)))
        if topology.current().pp.rank not in entry.stages:
            del self.entries[name]
            private.clear_data(entry.original)

    def values(self, entry: Entry, slicing: Slicing | None = None) -> np.ndarray:
        """The starting values of this rank's part, or of `slicing`. They do not depend on the layout."""
        slicing = slicing or entry.slicing
        dtype = np.dtype(private.dtype_name(entry.original.dtype))
        if entry.name in self._in_source:
            assert self._source is not None
            return slicing.read(self._source, entry.name, dtype)
        whole = entry.original if private.has_memory(entry.original) else self._initialise(entry)
        array = device.host_array(whole)
        if array.shape != slicing.global_shape:  # One of fleet's own layers has split it already.
            slicing = Slicing(array.shape, flat=slicing.flat)
        return slicing.read(ArraySource({entry.name: array}), entry.name, dtype)

    def materialise(self, entry: Entry) -> None:
        if entry.filled:
            return
        tensor, original = entry.tensor, entry.original
        if tensor is not original or not private.has_memory(tensor) or entry.name in self._in_source:
            private.set_values(tensor, self.values(entry))
            private.initializer.set(original, None)  # As Paddle's own `initialize` leaves it.
        placement.move(tensor)
        if tensor is not original:
            private.clear_data(original)
        entry.filled = True

    def materialise_all(self) -> None:
        for entry in self.entries.values():
            self.materialise(entry)

    def release_source(self) -> None:
        self._source, self._in_source = None, set()

    def held(
        self, entry: Entry, tensor: paddle.Tensor | None = None, slicing: Slicing | None = None, sharded: bool = False
    ) -> Held:
        """`sharded` says that no other rank of the sharding group has these elements."""
        job = topology.current()
        replicas = job.replicas(entry.split | SHARDED if sharded else entry.split)
        index, count = 0, 1
        for axis in replicas:
            index, count = index * axis.size + axis.rank, count * axis.size
        # Running statistics may differ between replicas, and the first rank's stand.
        is_weight = entry.trainable or entry.name.endswith(".weight")
        primary = job.pp.rank == entry.stages[0] and index == (self._owners(count)[entry.name] if is_weight else 0)
        return Held(entry.name, entry.tensor if tensor is None else tensor, slicing or entry.slicing, primary)

    def _owners(self, count: int) -> dict[str, int]:
        """Which of `count` replicas saves each weight: the largest first, each to the one with the least so far."""
        if count not in self._dealt:
            loads, self._dealt[count] = np.zeros(count, np.int64), {}
            for name in sorted(self.shapes, key=lambda name: -math.prod(self.shapes[name])):
                self._dealt[count][name] = owner = int(loads.argmin())
                loads[owner] += math.prod(self.shapes[name])
        return self._dealt[count]

    def _initialise(self, entry: Entry) -> paddle.Tensor:
        """Draw the whole weight from a stream of its own, so that its values depend only on its name."""
        initialiser = private.initializer.of(entry.original, None)
        if initialiser is None:
            raise ModuleError(f"{entry.name} has no values and no initialiser. Build the module anew for this engine.")
        whole = private.Parameter(list(entry.slicing.global_shape), entry.original.dtype)
        paddle.seed(derive_seed(self._seed, "weight", entry.name))
        initialiser(whole, None)
        return whole

    def _find_whole_model(self, job: topology.Topology) -> dict[str, Shape]:
        """A module built on fleet's layers holds only its own part, so ask the other ranks."""
        mine = {name: entry.slicing.global_shape for name, entry in self.entries.items()}
        parts = job.world.gather((job.pp.rank, mine))
        for name, entry in self.entries.items():
            entry.stages = tuple(sorted({stage for stage, shapes in parts if name in shapes}))
        weights = {name.partition("@")[0]: shape for name, shape in mine.items()}
        if any(other != weights for other in job.loss.gather(weights)):
            raise ModuleError("The ranks built models with different weights. Build the same model on every rank.")
        return {name: shape for _, shapes in parts for name, shape in shapes.items()}

    def _agree_on_built_values(self, job: topology.Topology, staged: bool) -> None:
        """Ranks may have built the module under different seeds. The first rank's values stand."""
        for entry in self.entries.values():
            if private.has_memory(entry.original):
                for axis in [*job.replicas(entry.split), *([] if staged else [job.pp])]:
                    placement.broadcast(entry.original, axis)


def _was_given_values(tensor: paddle.Tensor) -> bool:
    """Whether a script has set a weight that was built without memory."""
    return private.initializer.of(tensor, None) is not None and private.has_memory(tensor)


def _describe(name: str, place: _Place, job: topology.Topology) -> Entry:
    tensor = place[0][place[1]]
    if half_weights.is_narrowed(tensor):  # By an earlier engine.
        half_weights.widen(tensor)
    if tensor.dtype in (paddle.float16, paddle.bfloat16):
        raise ModuleError(
            f"{name} is in half precision. Keep weights in float32, and set Engine.mix_precision to compute in half."
        )
    shape = tuple(tensor.shape)
    slicing = Slicing(shape)
    # A module may hold only a part already. Fleet's layers say so with `is_distributed`, and others name their axes.
    marked = getattr(tensor, "split_over", ["mp"] if getattr(tensor, "is_distributed", False) else [])
    if split := frozenset(axis for axis in marked if job.axes[axis].size > 1):
        (index, count), axis = job.part(split), getattr(tensor, "split_axis", None)
        if axis is None:  # How the parts join is unknown, so each is a tensor of its own.
            name = f"{name}@{index}/{count}"
        else:
            length = shape[axis]
            whole = (*shape[:axis], length * count, *shape[axis + 1 :])
            slicing = Slicing(whole, axis, ((index * length, (index + 1) * length),))
    return Entry(name, slicing, split, (job.pp.rank,), [place], tensor)


def _places(module: nn.Layer, loose: Iterable[paddle.Tensor]) -> Iterator[tuple[str, _Place]]:
    model = getattr(module, "model", None)
    roots = [("", model), ("module:", module)] if isinstance(model, nn.Layer) else [("", module)]
    seen: set[int] = set()
    for prefix, root in roots:
        for path, layer in root.named_sublayers(include_self=True):
            if id(layer) in seen:
                continue
            seen.add(id(layer))
            for table in (private.own_parameters.of(layer), private.own_buffers.of(layer)):
                for key, tensor in table.items():
                    if tensor is not None and key not in private.unsaved_buffer_names.of(layer):
                        yield prefix + (f"{path}.{key}" if path else key), (table, key)
    for index, parameter in enumerate(loose):
        yield f"loose:{index}", ({"": parameter}, "")
