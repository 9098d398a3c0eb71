"""One start of an elastic job on MPI, which does not outlive a failure or a change of hosts."""

from collections.abc import Mapping
from dataclasses import replace

from hvd._bootstrap import ELASTIC_VARIABLE, Answer, Bytes, Message
from hvd.launch._elastic import host_probes, root_cause
from hvd.launch._elastic.policy import Policy
from hvd.launch._job import Outcome, Source, monitor
from hvd.launch._mpi import Installation, mpiexec
from hvd.launch._spec import JobSpec


class Restarting:
    def __init__(self, job: JobSpec, policy: Policy, mpi: Installation) -> None:
        self._job = mpiexec.as_placed(job, mpi)
        self._policy = policy
        self._mpi = mpi
        self._reports: dict[int, Message] = {}
        self._is_resizing = False
        self.placement = self._job.placement

    def run(
        self, owns_process: bool, source: Source | None, services: Mapping[str, Answer]
    ) -> Outcome | None:
        """None if all ranks are to start again."""
        job, store = self._job, self._policy.store
        informed = replace(job, variables={**job.variables, **store.variables_for(job)})
        services = {**services, ELASTIC_VARIABLE: self._answer}
        outcome = monitor.run(informed, self._mpi, owns_process, source, services, store.on_ending)
        self._policy.ranks = outcome.ranks
        if outcome.signal is not None:
            return outcome
        if self._is_resizing:
            self._policy.note_change_of_hosts()
        elif outcome.status != 0 or Message.SECONDARY_FAILURE in self._reports.values():
            cause = root_cause.find(
                job,
                outcome,
                self._reports,
                lambda names: host_probes.unreached(
                    names, ["true"], job, self._mpi, job.start_seconds
                ),
            )
            self._policy.blame(cause, outcome.status, self.placement)
        else:
            return outcome
        self._policy.count_reset()
        return None

    def _answer(self, message: Message, subject: int, body: bytearray) -> Bytes:
        if message in (Message.KEEP, Message.RECALL):
            return self._policy.store.answer(message, subject, body)
        if message is Message.NEWS:
            best = self._policy.placement(self.placement)
            return b"changed" if dict(best) != dict(self.placement) else b""
        if message is Message.RESIZE:
            self._is_resizing = True
        else:
            self._reports.setdefault(subject, message)
        return b""
