"""csrc/bindings/tensorflow/done.cpp tells from a callback's address who is to free it.

If it wrongly keeps the address, the ranks crash here. If it wrongly takes a copy, they leak.
"""

import ctypes

import pytest

from tests.harness.remote import hvd, tf

OPS = 2000


def bytes_on_the_heap():
    word = ctypes.c_size_t
    fields = [("before", word * 7), ("used", word), ("after", word * 2)]
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = type("Usage", (ctypes.Structure,), {"_fields_": fields})
    return mallinfo2().used


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it needs glibc 2.33")
def test_tensorflows_done_callback_still_outlives_its_kernel_and_is_freed(on):
    def run():
        @tf.function(autograph=False)
        def count():
            return tf.while_loop(
                lambda n: n < 2 * OPS, lambda n: [n + hvd.allreduce(1, op=hvd.Sum)], [0]
            )

        def growth():
            before = bytes_on_the_heap()
            assert count()[0] == 2 * OPS
            return bytes_on_the_heap() - before

        return min(growth() for _ in range(5))  # caches fill in some runs, and a leak is in all

    assert max(on("tensorflow", 2, run)) < 16 * OPS  # a std::function takes 32 bytes or more
