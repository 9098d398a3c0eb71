"""Broadcasting strings, which the kernels take only as bytes."""

from typing import Any

import tensorflow as tf

from hvd._process_set import ProcessSet
from hvd.tensorflow._ops import kernels


def broadcast_strings(tensor: Any, root_rank: int, name: str, process_set: ProcessSet) -> Any:
    """The root's tensor of strings, whose lengths may differ from this rank's."""

    def roots(value: Any, part: str) -> Any:
        label = f"{name}_{part}"
        return kernels.collective("Broadcast", [value], label, process_set, root_rank=root_rank)[0]

    own = tf.io.decode_raw(tf.io.serialize_tensor(tf.convert_to_tensor(tensor)), tf.uint8)
    length = roots(tf.size(own), "length")
    codes = roots(tf.concat([own, tf.zeros([length], tf.uint8)], 0)[:length], "bytes")
    characters = tf.gather([bytes([code]) for code in range(256)], tf.cast(codes, tf.int32))
    return tf.io.parse_tensor(tf.strings.reduce_join(characters), tf.string)
