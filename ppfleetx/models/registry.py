"""What every family of models answers, and finding a family by its name or by its config.json."""

from __future__ import annotations

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel

from ppfleetx.config.modules import FAMILIES, OWN_FAMILIES, check_family_name, own_families
from ppfleetx.config.naming import is_users_own, load_named
from ppfleetx.errors import ModuleError
from ppfleetx.models.common.blocks import BlockSpec
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.hf.weight_names import WeightMap

F = TypeVar("F", bound="Family")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family(ABC):
    """A subclass is a family. An instance is a spec: the sizes and options of one model."""

    name: ClassVar[str]
    model_type: ClassVar[str]
    """As config.json has it."""
    architectures: ClassVar[tuple[str, ...]]
    """The classes of transformers whose weights we read. The first is the one that we write."""
    base_prefix: ClassVar[str] = ""
    """What precedes their names of all weights but the head's. A model saved without its head lacks it."""
    buffers: ClassVar[str] = ""
    """Matches tensors that older releases stored although they follow from the config."""
    harmless: ClassVar[tuple[str, ...]] = ()
    """Keys of config.json that change nothing here."""
    config_schema: ClassVar[type[BaseModel] | None] = None
    """The `Model` keys that it adds. Each sets the field of the same name."""
    training_only: ClassVar[frozenset[str]]
    """Fields that are no part of the architecture, so a resumed run may change them."""
    adjustable: ClassVar[frozenset[str]]
    """Fields of the architecture that may differ from the pretrained model's."""
    kind: ClassVar[str]
    module: ClassVar[str]

    carried: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keys of a published config.json that mean nothing here, and are written back with the model."""

    @abstractmethod
    def block(self, index: int = 0) -> BlockSpec:
        """The sizes and options of one layer."""

    @classmethod
    @abstractmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        """The fields, from a config.json."""

    @abstractmethod
    def write_config(self) -> dict[str, Any]: ...

    @abstractmethod
    def weight_map(self) -> WeightMap:
        """Their tensors for each of our weights."""

    def current_name(self, stored: str) -> str:
        """Transformers' name for a tensor that its older releases stored under this one."""
        return stored

    def as_stored(self, names: Collection[str]) -> Family:
        """The spec with any further parts that a file with these tensors holds."""
        return self

    def why_unconvertible(self) -> str | None:
        """The end of a sentence about a model that transformers has no class for."""
        return None

    @classmethod
    def from_config(cls: type[F], config: PublishedConfig) -> F:
        return cls(**cls.read_config(config), carried=config.finish(*cls.harmless))

    def architecture(self) -> dict[str, Any]:
        left_out = {"carried", *self.training_only}
        return {"name": self.name} | {
            key: item for key, item in dataclasses.asdict(self).items() if key not in left_out
        }

    def check_saved_whole(self) -> None:
        """A field that config.json loses would give `generate` and `convert` another model than was trained."""
        saved = PublishedConfig(Path(f"{self.name}.write_config"), json.loads(json.dumps(self.write_config())))
        found = self.from_config(saved).architecture()
        for key, value in self.architecture().items():
            if json.dumps(found[key]) != json.dumps(value) and found[key] != value:
                raise ModuleError(
                    f"The family {self.name} has {key} = {value}, but reads {found[key]} back from its config.json. "
                    "Add it to write_config and read_config."
                )


def register_family(family: type[F]) -> type[F]:
    """Make a family known by its `name` and its `model_type`. It also serves as a decorator."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise ModuleError(f"{family!r} is not a family. Derive it from LanguageSpec, or from a built-in family.")
    if family in _built_in():
        return family
    title = family.__name__
    if missing := [key for key in ("name", "model_type", "architectures") if key not in vars(family)]:
        raise ModuleError(f"The family {title} must set {' and '.join(missing)}, which its checkpoints are known by.")
    if family.__abstractmethods__:
        raise ModuleError(f"The family {title} must define {', '.join(sorted(family.__abstractmethods__))}.")
    if "__dataclass_fields__" not in vars(family):
        raise ModuleError(f"The family {title} needs the decorator @dataclass(frozen=True, kw_only=True).")
    for other in [*_built_in(), *(own for name, own in OWN_FAMILIES.items() if name != family.name)]:
        if other.name == family.name or other.model_type == family.model_type:
            raise ModuleError(f"The family {title} has the name or the model_type of {other.name}. Give it its own.")
    fields = {field.name for field in dataclasses.fields(family)}
    for key, field in getattr(family.config_schema, "model_fields", {}).items():
        if key not in fields or field.default is not None:
            raise ModuleError(f"Model.{key} must default to None, and be a field of {title}, which has its default.")
    OWN_FAMILIES[family.name] = family
    return family


def families() -> list[type[Family]]:
    return [*_built_in(), *map(register_family, own_families().values())]


def family_named(name: Any) -> type[Family]:
    """A known family, or the user's at `path/file.py:Class`."""
    if is_users_own(name):
        return register_family(load_named(name, {}, "Model.name"))
    check_family_name(name, "Model.name")
    return _load(name) if name in FAMILIES else register_family(own_families()[name])


def _built_in() -> list[type[Family]]:
    return list(dict.fromkeys(map(_load, FAMILIES)))


def _load(name: str) -> Any:
    return load_named(f"ppfleetx.models.{FAMILIES[name]}", {}, "Model.name")
