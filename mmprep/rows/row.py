"""A row remembers which of its keys were used, at every level, so that the others can be accounted for."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.rows.values import Cells, as_typed, kind_of, with_json_read, without_nulls

Renames = Mapping[str, str | tuple[str, ...]]  # our name for a field → the row's name, or for media several
# A key lies in the row itself, in a turn, a content part, a media entry, or any other object.
Level = Literal["row", "turn", "part", "entry", "object"]


class UnusedField(NamedTuple):
    """Nothing used this key. Its path is dotted, and passes through lists as if they were not there."""

    path: str
    key: str
    value: Any
    level: Level
    in_list: bool = False  # whether it lies in an unused list of objects


class Inference(NamedTuple):
    """Keys that no dialect used were found to mean these fields, with which the row is read again."""

    fields: dict[str, Any]  # by our names
    paths: tuple[str, ...]  # of those keys, which stay among the extras
    statement: str  # for the summary


class Row:
    """A null field counts as absent. `is_from_table` says that a schema may have added nulls to nested objects."""

    def __init__(
        self,
        values: dict[str, Any],
        renames: Renames,
        plain_fields: Collection[str] = (),
        *,
        is_from_table: bool = False,
        inferences: Sequence[Inference] = (),
    ) -> None:
        self.columns = values.columns if isinstance(values, Cells) else tuple(values)  # with those that are absent
        self.is_all_text = isinstance(values, Cells)
        if isinstance(values, Cells):
            key_for = values.key_for
            renames = {
                ours: key_for(theirs) if isinstance(theirs, str) else tuple(map(key_for, theirs))
                for ours, theirs in renames.items()
            }
            plain_fields, values = list(map(key_for, plain_fields)), with_json_read(values, renames)
        self.values, self.renames = values, renames
        self._plain_fields, self._is_from_table = plain_fields, is_from_table
        self._taken: set[str] = set()
        self._read: set[str] = set()  # dotted paths that were used, and stay among the extras all the same
        self._unused_within: list[UnusedField] = []
        # The fields as the dialects see them: our name → the row's own key.
        self._own_keys: dict[str, str] = dict(zip(values, values, strict=True))
        if renames:
            self._apply_renames()
        self._supplied: dict[str, Any] = {}
        self._asked_for: set[str] = set()  # of the supplied fields
        for inference in inferences:
            self._supplied |= inference.fields
            self._own_keys |= {name: name for name in inference.fields}
            self._read.update(inference.paths)

    def _apply_renames(self) -> None:
        for theirs in self.renames.values():
            for key in (theirs,) if isinstance(theirs, str) else theirs:
                self._own_keys.pop(key, None)
        for ours, theirs in self.renames.items():
            if isinstance(theirs, str) and (theirs in self.values or self.nested(theirs) is not None):
                self._own_keys[ours] = theirs

    def own_key(self, name: str) -> str:
        """Return the row's own spelling of one of our field names."""
        return self._own_keys.get(name, name)

    def mapped(self, name: str) -> str | None:
        """Return the key that the recipe maps to one of our names, if the row has it."""
        key = self.renames.get(name)
        return key if isinstance(key, str) and self.nested(key) is not None else None

    def is_supplied(self, name: str) -> bool:
        """Say whether this field was inferred."""
        return name in self._supplied

    def is_named(self, name: str) -> bool:
        """Say whether the recipe or an inference gives this field, rather than a key that happens to be called so."""
        return name in self._supplied or (name in self.renames and self.mapped(name) is not None)

    def take_if_named(self, name: str) -> Any:
        return self.take(name) if self.is_named(name) else None

    def has_used(self, inference: Inference) -> bool:
        """Say whether a reader has asked for what was inferred."""
        return not self._asked_for.isdisjoint(inference.fields)

    def has_any(self, names: frozenset[str]) -> bool:
        """Say quickly whether any of these fields may be there."""
        return not names.isdisjoint(self._own_keys)

    def peek(self, *names: str) -> Any:
        """Return the first of these fields that the row has, without counting it as used."""
        for name in names:
            if name in self._supplied:
                return self._supplied[name]
            if name in self._own_keys and (value := self.nested(self._own_keys[name])) is not None:
                return value
        return None

    def take(self, *names: str) -> Any:
        """Return the first of these fields that the row has, and keep it out of the extras."""
        found = None
        for name in names:
            if name in self._supplied and found is None:
                self._asked_for.add(name)
                return self._supplied[name]
            if name in self._own_keys:
                key = self._own_keys[name]
                value = self.nested(key)
                if found is None or value is None:
                    self._taken.add(key)
                    found = value if found is None else found
        return found

    def read(self, *names: str) -> Any:
        """Return the first of these fields that is not declared plain, and leave it among the extras.

        This is for the keys whose meaning is inferred. Programs may rely on finding them in the extras.
        """
        for name in names:
            if name in self._supplied:
                return self.take(name)
            if (value := self.peek(name)) is not None and not self.is_plain(self._own_keys[name]):
                self._read.add(self._own_keys[name])
                return value
        return None

    def take_several(self, name: str) -> list[Any] | None:
        """Return the values of the several fields that the recipe maps to `name`; None if it maps no list to it."""
        keys = self.renames.get(name)
        if keys is None or isinstance(keys, str):
            return None
        self._taken.update(keys)
        return [value for key in keys if (value := self.nested(key))]

    def nested(self, path: str) -> Any:
        """Return a field by its own key, or by a dotted path through nested objects and places in lists."""
        if path in self.values:
            return self.values[path]
        value: Any = self.values
        for name in path.split("."):
            if isinstance(value, list) and name.isdecimal():
                value = value[int(name)] if int(name) < len(value) else None
            else:
                value = value.get(name) if isinstance(value, dict) else None
        return value

    def note_read(self, path: str) -> None:
        """Count a key or a dotted path as used, and leave it among the extras."""
        self._read.add(path)

    def leave(self, holder: dict[str, Any], used: Collection[str], path: str, level: Level) -> None:
        """Note the keys of an object within a used field that its reader has not used."""
        for key, value in holder.items():
            if key not in used and value is not None:
                self._unused_within.append(UnusedField(f"{path}.{key}", key, value, level))

    def is_plain(self, path: str) -> bool:
        """Say whether `rows.plain_fields` names this key: by its path, by an object that holds it, or by its name."""
        return any(
            path == name or path.startswith(f"{name}.") or path.endswith(f".{name}") for name in self._plain_fields
        )

    def key_that_holds(self, text: str) -> str:
        """Return the used key within whose value this text stands."""
        written = json_values.dumps(text)[1:-1]
        return next((key for key in sorted(self._taken) if written in json_values.dumps(self.nested(key))), "")

    def as_written(self, value: Any) -> Any:
        """Return a nested value without the nulls that a table's schema has added. In JSON, a null is meant."""
        return without_nulls(value) if self._is_from_table else value

    def as_meant(self, value: Any) -> Any:
        """Return an unused value as its meaning is judged: in a CSV file, "0" is the number."""
        return as_typed(value) if self.is_all_text else value

    def extras(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self._taken}

    def unused_fields(self) -> list[UnusedField]:
        """Return every key that nothing used. An object is followed by the keys within it."""
        found: list[UnusedField] = []
        for key, value in self.values.items():
            if value is not None and key not in self._taken and key not in self._read:
                self._add_unused(UnusedField(key, key, value, "row"), found)
        for unused_field in self._unused_within:
            if unused_field.path not in self._read:
                self._add_unused(unused_field, found)
        return found

    def _add_unused(self, unused_field: UnusedField, found: list[UnusedField]) -> None:
        found.append(unused_field)
        if isinstance(unused_field.value, dict | list):
            count = len(found)
            self._add_within(unused_field.path, unused_field.value, found, unused_field.in_list)
            if len(found) == count and self._is_used_within(unused_field.path):
                found.pop()  # All of it was used.

    def _is_used_within(self, path: str) -> bool:
        return any(used.startswith(f"{path}.") for used in self._read | self._taken)

    def _add_within(
        self, path: str, value: dict[str, Any] | list[Any], found: list[UnusedField], in_list: bool
    ) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                inner = f"{path}.{key}"
                if item is not None and inner not in self._read and inner not in self._taken:
                    self._add_unused(UnusedField(inner, key, item, "object", in_list), found)
        elif value and not isinstance(value[0], int | float):  # A list of numbers may be long, and holds no key.
            for item in value:
                if isinstance(item, dict | list):
                    self._add_within(path, item, found, in_list=True)


def row_id(row: Row) -> str | None:
    """Return the row's own id as text, if it has one."""
    value = row.take("id")
    return value if value is None or isinstance(value, str) else json_values.dumps(value)


def row_group(row: Row, field: str | None) -> str:
    """Return the value of the field that `bucket.group_by` names."""
    if field is None:
        return ""
    value = row.nested(field)
    row.note_read(field)
    if isinstance(value, str) and value.strip():
        return value
    if value is None:
        fault = "null" if field in row.values else "missing"
    else:
        fault = "empty" if isinstance(value, str) else f"{kind_of(value)}, not a string"
    raise RowError(
        Reason.BAD_GROUP, f'bucket.group_by needs the field "{field}", which is {fault}. Give it a text value.'
    )
