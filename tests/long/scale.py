"""Random collectives on many ranks, against NumPy: in the whole job, and in sets that span hosts.

Usage, in the source tree: horovodrun -np 64 -H HOSTS python -m tests.long.scale [batches]
"""

import sys

import hvd
from tests.harness import cases

LONGEST = 4000  # every rank works out every rank's input


def main(batches=24):
    hvd.init()
    everyone = range(hvd.size())
    # The sets have unequal numbers of ranks on the hosts, and no power of two in all.
    subsets = [hvd.add_process_set(list(ranks)) for ranks in (everyone[::3], everyone[1:])]
    for seed, process_set in enumerate([hvd.global_process_set, *subsets]):
        if process_set.included():
            cases.check_many(seed, batches, LONGEST, process_set)
    hvd.barrier()
    if hvd.rank() == 0:
        print(f"{3 * batches} batches are right on {hvd.size()} ranks of {hvd.cross_size()} hosts")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
