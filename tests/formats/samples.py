"""Records with every field set, made from their types, so that no field has to be remembered here."""

import msgspec
from msgspec import inspect

from orlop.model.records import KINDS


def every_field():
    """For each kind, one record as plain data."""
    return {name: plain(sample(inspect.type_info(kind), name)) for name, kind in KINDS.items()}


def plain(record):
    return msgspec.json.decode(msgspec.json.encode(record))


def sample(kind, name, unlike=None):
    """A value of the type. It is not `unlike`, since a default is never stored."""
    match kind:
        case inspect.StructType():
            return kind.cls(**{f.name: sample(f.type, f.name, f.default) for f in kind.fields})
        case inspect.UnionType():
            return sample(next(t for t in kind.types if not isinstance(t, inspect.NoneType)), name, unlike)
        case inspect.Metadata():
            return sample(kind.type, name, unlike)
        case inspect.LiteralType() | inspect.EnumType():
            values = list(kind.values if isinstance(kind, inspect.LiteralType) else kind.cls)
            return next((value for value in values if value != unlike), values[0])
        case inspect.VarTupleType() | inspect.ListType():
            return (sample(kind.item_type, name),)
        case inspect.TupleType():
            return tuple(sample(item, name) for item in kind.item_types)
        case inspect.DictType():
            return {sample(kind.key_type, "key"): sample(kind.value_type, name)}
        case inspect.BoolType():
            return unlike is not True
    simple = {inspect.IntType: 7, inspect.FloatType: 7.5, inspect.BytesType: name.encode()}
    return (simple | {inspect.StrType: name, inspect.AnyType: name})[type(kind)]
