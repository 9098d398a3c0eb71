"""Which links are measured at the same time.

Hosts are numbered from 0. A *link* is a sender and a receiver. A *step* is links that share no
host, and so no network card. A *round* is a step and then its reverse.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection

Link = tuple[int, int]
Step = list[Link]

# Up to so many links are measured again one at a time, so that none can slow another. With fewer,
# noise could name a link of 8 hosts. Each takes about a third of a second.
_MOST_ALONE = 64


def rounds_for_all_pairs(hosts: int) -> int:
    return hosts if hosts % 2 else hosts - 1


def tournament(hosts: int, most_rounds: int, seed: int) -> list[Step]:
    """Every link once, or those of a random `most_rounds` rounds. O(hosts) for each round."""
    total = rounds_for_all_pairs(hosts)
    # Seated in order, the hosts of two racks might never meet in a sample.
    rng = random.Random(seed)
    seated = rng.sample(range(hosts), hosts)
    steps = []
    for turn in rng.sample(range(total), min(total, most_rounds)):
        # On a circle of `total` seats, those at one distance either side of seat `turn` meet.
        pairs = [((turn - gap) % total, (turn + gap) % total) for gap in range(1, total // 2 + 1)]
        if total < hosts:
            pairs.append((turn, total))
        steps.append([(seated[a], seated[b]) for a, b in pairs])
        steps.append([(seated[b], seated[a]) for a, b in pairs])
    return steps


def steps_for(links: Collection[Link]) -> list[Step]:
    """A step for each link, or for many, under twice as many steps as the busiest host has links.

    O(links * steps).
    """
    if len(links) <= _MOST_ALONE:
        return [[link] for link in sorted(links)]
    steps: dict[int, Step] = defaultdict(list)
    busy: dict[int, set[int]] = defaultdict(set)
    for link in sorted(links):
        sending, receiving = (busy[host] for host in link)
        free = next(i for i in itertools.count() if i not in sending and i not in receiving)
        steps[free].append(link)
        sending.add(free)
        receiving.add(free)
    return list(steps.values())
