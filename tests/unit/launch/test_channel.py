"""The signed channel between a launcher and its ranks."""

import contextlib
import json
import pickle
import socket

import pytest

from hvd._bootstrap.channel import Message, SignedConnection
from hvd.launch._hosts.lists import Host
from hvd.launch._job.server import Channels
from hvd.launch._spec import JobSpec


@contextlib.contextmanager
def serving(job, answer):
    with contextlib.closing(Channels(job, {"NAME": answer})) as channels:
        yield channels.invitations(job.hosts)["NAME"]


def test_one_host_needs_no_port():
    with serving(JobSpec([], 1, [Host("localhost", 1)], 30), print) as secret:
        (address,) = json.loads(secret)[1]
        assert address.startswith("\0")


def test_only_the_holder_of_the_key_is_heard():
    heard = []

    def answer(kind, rank, body):
        heard.append(body)
        return b"the task"

    def exchange(connection, key):
        channel = SignedConnection(connection, key)
        channel.send(Message.RESULT, 0, pickle.dumps(key))
        return channel.receive(Message.ANSWER)[2]

    def connect():
        return socket.create_connection(address, timeout=60)

    with serving(JobSpec([], 1, [Host("127.0.0.2", 1)], 30), answer) as secret:
        key, addresses, _ = json.loads(secret)
        key, address = bytes.fromhex(key), ("127.0.0.1", addresses[0][1])
        with connect(), connect() as stranger:  # one that says nothing holds up nobody
            with pytest.raises(ConnectionError):
                exchange(stranger, b"another key")
            rank = connect()
            assert exchange(rank, key) == b"the task"
    with rank, pytest.raises(ConnectionError):  # its job has ended
        exchange(rank, key)
    assert heard == [pickle.dumps(key)]


@pytest.mark.parametrize("position", [0, 6, 20, 47, -1])
def test_a_changed_message_is_refused(position):
    near, far = socket.socketpair()
    with near, far:
        SignedConnection(near, b"key").send(Message.RESULT, 1, b"result")
        message = bytearray(far.recv(1000))
        message[position] ^= 1
        near.sendall(message)
        with pytest.raises(ConnectionError, match="signature"):
            SignedConnection(far, b"key").receive(*Message)
