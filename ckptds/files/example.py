"""parse_example: `tf.train.Example` on protobuf alone."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptds.codec.spans import BytesLike, as_view
from ckptds.common.extras import require_extra
from ckptds.errors import DataError

_DTYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}


@cache
def _protobuf(module: str) -> Any:
    return require_extra(f"google.protobuf.{module}", "files", "parse_example")


@cache
def _example_class() -> Any:
    """The schema of tensorflow/core/example/example.proto, in a pool of its own so that TensorFlow's can be loaded too.

    On the wire a map is a list of entries, and one with a `bytes` key lets us report a name that is not UTF-8.
    """
    descriptors = _protobuf("descriptor_pb2")
    field = descriptors.FieldDescriptorProto
    schema = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")

    def declare(name: str, label: int, **kinds: int | str) -> Any:
        message = schema.message_type.add(name=name)
        for number, (member, kind) in enumerate(kinds.items(), 1):
            typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=member, number=number, label=label, **typed)
        return message

    declare("BytesList", field.LABEL_REPEATED, value=field.TYPE_BYTES)
    declare("FloatList", field.LABEL_REPEATED, value=field.TYPE_FLOAT)
    declare("Int64List", field.LABEL_REPEATED, value=field.TYPE_INT64)
    feature = declare(
        "Feature", field.LABEL_OPTIONAL, bytes_list="BytesList", float_list="FloatList", int64_list="Int64List"
    )
    feature.oneof_decl.add(name="kind")
    for member in feature.field:
        member.oneof_index = 0
    declare("Entry", field.LABEL_OPTIONAL, key=field.TYPE_BYTES, value="Feature")
    declare("Features", field.LABEL_REPEATED, feature="Entry")
    declare("Example", field.LABEL_OPTIONAL, features="Features")
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(schema)
    return _protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(record: BytesLike) -> dict[str, NDArray[Any]]:
    r"""Parse `record`, a serialized `tf.train.Example`, into a 1-D array for each feature, in order of name.

    Arrays are `int64`, `float32`, or `object` holding `bytes`. A feature of no kind is an empty `object` array.

    >>> ckptds.parse_example(b"\n\x0f\n\r\n\x03ids\x12\x06\x1a\x04\n\x02\x07\x08")
    {'ids': array([7, 8])}
    """
    example_class = _example_class()
    try:
        example = example_class.FromString(record if type(record) is bytes else as_view(record).tobytes())
        features = {entry.key.decode(): entry.value for entry in example.features.feature}
    except (_protobuf("message").DecodeError, UnicodeDecodeError) as error:
        raise DataError(f"parse_example: the record is not a tf.train.Example, or is damaged ({error}).") from None
    if len(_protobuf("unknown_fields").UnknownFieldSet(example)):
        raise DataError(
            "parse_example: the record has fields that a tf.train.Example lacks, which would be lost. "
            "It may be a SequenceExample; parse it with that message's own class."
        )
    return {name: _array(features[name]) for name in sorted(features)}


def _array(feature: Any) -> NDArray[Any]:
    kind = feature.WhichOneof("kind") or "bytes_list"
    return np.array(getattr(feature, kind).value[:], _DTYPES[kind])
