"""The feature config: what a user says of a log's columns, by flags, in a TOML file or in a dict."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Annotated, Any

import msgspec

from densedemo.data.sources.decoding import check_encoding
from densedemo.errors import DenseDemoError
from densedemo.toml_files import read_toml

_Size = Annotated[int, msgspec.Meta(gt=0, le=2**32)]


class FeatureConfig(msgspec.Struct, omit_defaults=True, kw_only=True):
    """The role of each column. The fields are the flags of `convert table`, and the keys of its TOML
    file.

    Columns are given by name or by number. `config_schema.py` makes a schema of them.
    """

    label: list[str] = []
    real_label: list[str] = []
    categorical: list[str] = []
    multi_valued: list[str] = []
    numeric: list[str] = []
    vector: list[str] = []
    cross: list[list[str]] = []
    list_weights: dict[str, str] = {}
    share: list[list[str]] = []
    max_length: dict[str, _Size] = {}
    newest_first: list[str] = []
    padding: dict[str, str | int] = {}
    disjoint: list[str] = []
    log: list[str] = []
    edges: dict[str, list[float]] = {}
    where: list[str] = []
    column_names: list[str] = []
    group: str | None = None
    weight: str | None = None
    id_column: str | None = None
    list_separator: str | None = None
    encoding: str | None = None
    buckets_per_slot: _Size | None = None
    skip_bad_rows: bool = False

    def joined_with(self, later: "FeatureConfig") -> "FeatureConfig":
        """Returns both configs as one. Lists add up, and a single value of the later one wins."""

        def join(name: str) -> Any:
            ours, theirs = getattr(self, name), getattr(later, name)
            if isinstance(ours, list) and name != "column_names":
                known = set(map(str, ours))
                return ours + [item for item in theirs if str(item) not in known]
            return ours | theirs if isinstance(ours, dict) else theirs or ours

        return FeatureConfig(**{name: join(name) for name in self.__struct_fields__})

    def without_labels(self) -> "FeatureConfig":
        """Returns the config for rows that are yet to be scored."""
        return msgspec.structs.replace(self, label=[], real_label=[], weight=None, group=None)

    def text_encoding(self) -> str | None:
        """Returns `encoding`, and refuses one that Python does not know."""
        try:
            check_encoding(self.encoding or "utf-8")
        except ValueError as error:
            raise DenseDemoError(f"the `encoding` of the features {error}.") from None
        return self.encoding

    def columns(self) -> list[str]:
        """Returns each column that has a role."""
        roles = [self.label, self.real_label, self.categorical, self.multi_valued, self.numeric]
        roles += [self.vector, *self.cross, list(self.list_weights.values())]
        others = [*self.log, *self.edges, self.group, self.weight]
        return list(dict.fromkeys(filter(None, chain(*roles, others))))


# The fields that list columns. Each may also be written as one text with commas.
_LISTS = {f.name for f in msgspec.structs.fields(FeatureConfig) if f.type == list[str]} - {"where"}


def read_feature_config(
    source: str | os.PathLike[str] | Mapping[str, object], name: str = "features"
) -> FeatureConfig:
    """Returns the config in a TOML file, or in a dict with the same keys, which messages call `name`."""
    what = name if isinstance(source, Mapping) else os.fspath(source)
    fields = source if isinstance(source, Mapping) else read_toml(what, "a features file")
    keys = FeatureConfig.__struct_fields__
    try:
        for key in (str(key) for key in fields if key not in keys):
            nearest = get_close_matches(key, keys, 1, 0)[0]
            raise ValueError(f"it has the unknown field `{key}`, to which `{nearest}` is nearest")
        return msgspec.convert({n: _as_flags_allow(n, v) for n, v in fields.items()}, FeatureConfig)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DenseDemoError(
            f"{what} does not describe features: {error}. It takes {', '.join(keys)}."
        ) from error


def _as_flags_allow(name: str, value: object) -> object:
    """Returns a value in full: `"a,b"` as `["a", "b"]`, and one set of columns as a list of one."""
    if name in ("share", "cross"):
        are_names = isinstance(value, list) and all(
            isinstance(v, str) and "," not in v for v in value
        )
        groups = [value] if value and (isinstance(value, str) or are_names) else value
        return [_as_flags_allow("label", g) for g in groups] if isinstance(groups, list) else value
    if isinstance(value, str) and name in _LISTS:
        return [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, list) and name in _LISTS:
        return [str(item) if type(item) is int else item for item in value]
    return [value] if isinstance(value, str) and name == "where" else value
