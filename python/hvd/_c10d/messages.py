"""A group's sends and receives. Peers are ranks of the group."""

from torch import Tensor

from hvd import _core
from hvd._c10d.any_source import Listener, Search
from hvd._c10d.call import BadArgument, Members, only
from hvd._c10d.options import seconds_of
from hvd._c10d.pending import Pending
from hvd._c10d.tensors import bare
from hvd._c10d.timeouts import Timeouts
from hvd._c10d.work import After, Handle, Work, on_stream, stream_of
from hvd._collectives import messages


class Messages:
    def __init__(
        self, engine: _core.Engine, members: Members, pending: Pending, timeouts: Timeouts
    ) -> None:
        self._engine = engine
        self._members = members
        self._pending = pending
        self._timeouts = timeouts
        self._listener = Listener(engine, members.ranks)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        source = self._checked("send", tensors, peer, tag)
        if self._pending.uses:
            self._pending.make_way((), [source])
        destination = self._members.ranks[peer]
        handle = messages.start_send(self._engine, source, destination, tag, flat=True)
        work = Work(self._members.label(f"send to rank {destination}"), handle, tensors)
        self._pending.add(work, (), [source], "send")
        return work

    def receive(self, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        """From any rank if `peer` is None."""
        output = self._checked("recv", tensors, peer, tag)
        ranks = self._members.ranks
        label = self._members.label("recv" if peer is None else f"recv from rank {ranks[peer]}")
        # To wait for these might never end, as when all ranks send a tensor and receive into it.
        earlier = self._pending.in_the_way([output], ()) if self._pending.uses else []
        buffer = output.new_empty(output.shape) if earlier else output
        stream = stream_of(tensors)

        def start(source: int) -> Handle:
            with on_stream(stream):
                return messages.start_receive(self._engine, buffer, ranks[source], tag, flat=True)

        if peer is None:
            search = Search(label, tag, seconds_of(self._timeouts.default), start)
            self._listener.add(search)
            handle: Handle = search
        else:
            with self._listener.lock:
                handle = start(peer)
        if earlier:
            work = Work(label, After(earlier, handle), tensors, output.copy_)
        else:
            work = Work(label, handle, tensors)
        work.source = lambda: search.source if peer is None else peer
        self._pending.add(work, [output], (), "receive")
        if earlier:
            work.when_settled()
        return work

    def _checked(self, operation: str, tensors: list[Tensor], peer: int | None, tag: int) -> Tensor:
        members = self._members
        try:
            if peer == members.rank or members.size == 1:
                raise BadArgument("the peer is this rank itself. Copy the tensor instead.")
            if peer is not None:
                members.world_rank("peer", peer)
            if tag < 0:
                raise BadArgument(f"the tag is {tag}. Pass 0 or more.")
            return only(bare(tensors))
        except BadArgument as problem:
            raise ValueError(f"{members.label(operation)}: {problem}") from None
