"""Turns what a client has sent into the arrays that a signature takes, or refuses it."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from densedemo.arrays import Array
from densedemo.data.normalization import LIST_SEPARATOR
from densedemo.serving.server.model import Signature, Spec
from densedemo.serving.server.refusals import RefusalError

DEEPEST = 8  # lists in lists, in one input
_SEPARATOR = LIST_SEPARATOR.encode()
_EXACT_FLOATS = 2**24
# Any other byte in the text of a list may part two items.
_WITHIN_ITEMS = bytes(
    byte for byte in range(256) if byte > 127 or chr(byte).isalnum() or chr(byte) in "-_."
)


def as_arrays(
    signature: Signature, given: Mapping[str, object], most_ids: int, as_rows: bool = False
) -> dict[str, Array]:
    """Takes arrays, or nested lists of JSON's values, which may have come `as_rows`.

    Beyond TensorFlow Serving's rules, an id may be an integer, a list may be a list, and null is a blank.
    """
    if given.keys() != signature.inputs.keys():
        missing = [f"{name} is missing" for name in signature.inputs if name not in given]
        unknown = [f"{name} is unknown" for name in given if name not in signature.inputs]
        raise RefusalError(
            f"the inputs of {signature.name} are {', '.join(signature.inputs)}, but "
            f"{' and '.join((missing + unknown)[:4])}"
        )
    traits = signature.traits
    ids = sum(
        _count_values(given[n]) for n, spec in signature.inputs.items() if spec.dtype.kind != "f"
    )
    _check_ids(ids, most_ids)
    for name, spec in signature.inputs.items():
        if traits.is_hexadecimal and spec.dtype == object:
            _check_texts(name, given[name])
    # A candidate's lists lie as deep as its ids show. Without those, only the row format tells.
    singles = (
        n
        for n in traits.candidates
        if n not in traits.lists and signature.inputs[n].dtype.kind != "f"
    )
    depth = min((_depth_of(given[name]) for name in singles), default=2 if as_rows else None)
    depths = {name: depth if name in traits.candidates else 1 for name in traits.lists}
    arrays = {
        n: _as_array(n, given[n], spec, depths.get(n)) for n, spec in signature.inputs.items()
    }
    lists = b"".join(chain.from_iterable(arrays[name].flat for name in traits.lists))
    _check_ids(len(lists.translate(None, _WITHIN_ITEMS)), most_ids)
    return arrays


def _check_texts(name: str, given: object) -> None:
    _, values = _flattened(name, given.tolist() if isinstance(given, np.ndarray) else given, None)
    if not all(isinstance(value, str | bytes | None) for value in values):
        raise RefusalError(f"{name} takes hexadecimal ids, as texts")


def _check_ids(count: int, most: int) -> None:
    if count > most:
        raise RefusalError(
            f"the request has about {count:,} ids and items, and the limit is {most:,}"
        )


def _count_values(given: object) -> int:
    if isinstance(given, np.ndarray):
        return given.size
    count, values = 0, [given]
    while values:
        lists = [value for value in values if type(value) is list]
        count += len(values) - len(lists)
        values = list(chain.from_iterable(lists))
    return count


def count_rows(signature: Signature, arrays: Mapping[str, Array]) -> int:
    """Returns the count of samples, and refuses inputs that disagree, which TensorFlow might broadcast."""
    if candidates := signature.traits.candidates:  # The graph checks their shapes.
        sizes = (arrays[name].size for name in candidates if arrays[name].dtype == object)
        return max(sizes, default=arrays[candidates[0]].size)
    counts = {
        name: len(values)
        for name, values in arrays.items()
        if values.ndim and name not in signature.traits.ragged
    }
    if len(set(counts.values())) > 1 and signature.traits.takes_samples:
        few, many = (pick(counts, key=counts.__getitem__) for pick in (min, max))
        raise RefusalError(f"{few} has {counts[few]} samples, and {many} has {counts[many]}")
    return max(counts.values(), default=1)


def _as_array(name: str, given: object, spec: Spec, list_depth: int | None) -> Array:
    if (
        isinstance(given, np.ndarray)
        and given.dtype == spec.dtype
        and given.ndim <= (list_depth or DEEPEST)
    ):
        array = given
    else:
        nested = given.tolist() if isinstance(given, np.ndarray) else given
        shape, values = _flattened(name, nested, list_depth)
        if spec.dtype == object:
            array = np.array([_as_text(name, value, bool(list_depth)) for value in values], object)
        else:
            array = _as_numbers(name, values, spec.dtype)
        array = array.reshape(shape)
    if spec.shape is None or (spec.shape == (None,) and array.ndim == 1):
        return array
    wanted = spec.shape
    if len(wanted) != array.ndim or any(
        w not in (None, n) for w, n in zip(wanted, array.shape, strict=True)
    ):
        described = ", ".join("any" if size is None else str(size) for size in wanted)
        raise RefusalError(f"{name} has the shape {list(array.shape)}, and must have [{described}]")
    return array


def _depth_of(given: object) -> int:
    depth = 0
    while isinstance(given, list):
        depth, given = depth + 1, given[0] if given else None
    return depth + np.ndim(given) if isinstance(given, np.ndarray) else depth


def _flattened(name: str, nested: object, list_depth: int | None) -> tuple[list[int], list[object]]:
    """Returns the shape of nested lists, and their values. Lists at `list_depth` count as values."""
    shape: list[int] = []
    values = [nested]
    while len(shape) != list_depth and (lists := [v for v in values if isinstance(v, list)]):
        if len(lists) < len(values) or len(set(map(len, lists))) > 1:
            raise RefusalError(f"{name} has lists of different lengths, or lists beside values")
        if len(shape) == DEEPEST:
            raise RefusalError(f"{name} is nested deeper than the limit of {DEEPEST}")
        shape.append(len(lists[0]))
        values = list(chain.from_iterable(lists))
    return shape, values


def _as_text(name: str, value: object, is_list: bool) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeError:
            raise RefusalError(f"{name} has a text that is not Unicode") from None
    if isinstance(value, int):
        return str(value).lower().encode()
    if value is None:
        return b""
    if isinstance(value, list) and is_list:
        # A separator before each item keeps any rule from splitting it.
        return b"".join(_SEPARATOR + _as_item(name, item) for item in value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_FLOATS:
        return b"%d" % value
    raise RefusalError(f"{name} takes texts or whole numbers, and not {value!r:.40}")


def _as_item(name: str, item: object) -> bytes:
    """The items of a list may be weights."""
    is_weight = isinstance(item, float) and not item.is_integer()
    return repr(item).encode() if is_weight else _as_text(name, item, is_list=False)


def _as_numbers(name: str, values: list[object], dtype: np.dtype) -> Array:
    is_real = dtype.kind not in "iub"
    kinds = {int, float, bool, type(None)} if is_real else {bool if dtype.kind == "b" else int}
    if wrong := [value for value in values if type(value) not in kinds]:
        raise RefusalError(f"{name} takes {dtype.name}, and not {wrong[0]!r:.40}")
    try:
        with np.errstate(over="raise"):
            array = np.array(values, np.float64 if is_real else dtype).astype(dtype)
        if is_real or array.tolist() == values:
            return array
    except (OverflowError, FloatingPointError):
        pass
    raise RefusalError(f"{name} has a number that is too large for {dtype.name}")
