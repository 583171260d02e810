"""Protocol Buffers classes from a table of the fields that we read.

A model is then read without importing its framework, which takes longer than verifying a cached build.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# Per message, each field's number and type. `*` marks a repeated field. A map is a list of entries on the wire.
Schema = Mapping[str, Mapping[str, tuple[int, str]]]


def message_class(schema: Schema, name: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="model.proto", syntax="proto2")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, spelling) in fields.items():
            field, kind = message.field.add(name=field_name, number=number), spelling.lstrip("*")
            field.label = field.LABEL_REPEATED if spelling.startswith("*") else field.LABEL_OPTIONAL
            if kind in schema:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def parse(cls: Any, data: bytes) -> Any:
    """Parses a message, or returns None if the bytes are not one."""
    try:
        return cls.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None
