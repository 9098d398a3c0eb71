"""Time hvd beside its peers, print the tables of docs/performance.md and redraw its plots."""

import dataclasses
from pathlib import Path

import baseline
import between_hosts
import on_one_host
import peers
import torch_backend


def main() -> None:
    parser = peers.parser(__doc__)
    parser.add_argument("--hosts", help="8 hosts, separated by commas, for the network's tables")
    parser.add_argument("--interface", default="eth0", help="that joins the hosts")
    parser.add_argument("--gbit", type=float, default=1, help="its line rate")
    parser.add_argument(
        "--baseline",
        type=Path,
        help="an environment with another build of hvd, to time in place of the peers",
    )
    every = [*on_one_host.SECTIONS, *between_hosts.SECTIONS, *torch_backend.SECTIONS]
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    options = parser.parse_args()

    launch = peers.Launch(options.peers, options.ranks, options.runs, baseline=options.baseline)
    apart = dataclasses.replace(launch, hosts=options.hosts, interface=options.interface)
    for name in options.only:
        if options.baseline and name not in baseline.SECTIONS:
            continue
        print(f"\n## {name}\n", flush=True)
        on_one = name in on_one_host.SECTIONS
        if name in torch_backend.SECTIONS:  # with --hosts, between the first --ranks of them
            placed = between_hosts.on_hosts(apart, options.ranks) if options.hosts else launch
            torch_backend.SECTIONS[name](placed)
        elif not on_one and not options.hosts:
            print("This needs --hosts.")
        elif options.baseline:
            baseline.SECTIONS[name](launch if on_one else apart)
        elif on_one:
            on_one_host.SECTIONS[name](launch)
        else:
            between_hosts.SECTIONS[name](apart, options.gbit * 1e9 / 8)


if __name__ == "__main__":
    main()
