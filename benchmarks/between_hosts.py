"""compare.py's tables for several hosts. `line_rate` is in bytes a second."""

import math
from dataclasses import replace

import turns
from on_one_host import HERE, KIB, MIB, timed, trained
from peers import Launch, Table, print_steps, print_table, run, size_text

TCP_PAYLOAD = 0.956  # of the line rate, at an MTU of 1500
TRANSPORTS = ["hvd over TCP", "hvd", "Gloo"]


def on_hosts(launch: Launch, count: int, ranks_each: int = 1) -> Launch:
    names = (launch.hosts or "").split(",")[:count]
    hosts = ",".join(f"{name}:{ranks_each}" for name in names)
    return replace(launch, hosts=hosts, ranks=count * ranks_each)


def ring_bytes(size: int, hosts: int) -> float:
    return 2 * size * (hosts - 1) / hosts


def modelled_seconds(size: int, hosts: int, latency: float, rate: float) -> float:
    """A matching round, then two laps of the ring."""
    steps = math.ceil(math.log2(hosts)) + 2 * (hosts - 1)
    return steps * latency + ring_bytes(size, hosts) / rate


def bandwidth(launch: Launch, line_rate: float) -> None:
    size, table = 32 * MIB, {}
    for hosts in (3, 4, 8):
        times = timed([*TRANSPORTS, "MPICH"], on_hosts(launch, hosts), {"": f"allreduce:{size}"})
        ideal = ring_bytes(size, hosts) / line_rate * 1e6
        table[f"{hosts} hosts, %"] = {name: 100 * ideal / row[""] for name, row in times.items()}
    print_table(table, transposed=True)


def transports(launch: Launch, line_rate: float) -> None:
    """How many times as long MPI and Gloo take for an allreduce as the TCP transport does."""
    sizes = [8, 4 * KIB, 20_000, 64 * KIB, 300_008, MIB, 4 * MIB, 16 * MIB]
    cases = {size_text(size): f"allreduce:{size}" for size in sizes}
    command, table = [str(HERE / "collectives_worker.py")], {}
    for hosts in (2, 4):
        times = turns.medians(TRANSPORTS, on_hosts(launch, hosts), command, [*cases.values()])
        ours = times.pop(TRANSPORTS[0])
        table[f"{hosts} hosts: TCP, us"] = {title: ours[case] for title, case in cases.items()}
        for name, row in times.items():
            ratios = {title: row[case] / ours[case] for title, case in cases.items()}
            table[f"{hosts} hosts: {name} / TCP"] = ratios
    print_table(table)


def fused(launch: Launch, line_rate: float) -> None:
    """Many small tensors, over one tensor of their total."""
    count, size = 200, 16 * KIB
    cases = {"many": f"many_of_16k:{count}", "one": f"allreduce:{count * size}"}
    table: Table = {}
    for hosts, each in (3, 1), (4, 1), (7, 1), (8, 1), (4, 2), (3, 3):
        (times,) = timed(["hvd on torch"], on_hosts(launch, hosts, each), cases).values()
        table[f"{hosts} x {each}"] = {"Many / one": times["many"] / times["one"]}
    print_table(table, transposed=True)


def links(launch: Launch, line_rate: float) -> None:
    command = [str(HERE / "traffic_worker.py"), launch.interface]
    print_table({f"{n} a host": run("hvd", on_hosts(launch, 2, n), command) for n in (1, 2)})


def model(launch: Launch, line_rate: float) -> None:
    """The latency is that of one step of a 4-byte allreduce."""
    sizes = [MIB, 4 * MIB, 16 * MIB]
    table: Table = {}
    for hosts in (2, 4, 8):
        cases = {size_text(size): f"allreduce:{size}" for size in (4, *sizes)}
        (times,) = timed(["hvd"], on_hosts(launch, hosts), cases).values()
        latency = times["4 B"] / math.log2(hosts) * 1e-6
        table[f"{hosts} hosts"] = {"Latency, us": latency * 1e6}
        for size in sizes:
            expected = modelled_seconds(size, hosts, latency, TCP_PAYLOAD * line_rate) * 1e6
            table[f"{hosts} hosts"][size_text(size)] = times[size_text(size)] / expected
    print("Measured time over modelled time:\n")
    print_table(table)


def overlap(launch: Launch, line_rate: float) -> None:
    models = ["ResNet-18", "Transformer"]
    table = trained(on_hosts(launch, 2), models)
    for name in models:
        transfer = min(row[f"{name}: transfer"] for row in table.values())
        for row in table.values():
            hidden = transfer - row[f"{name}: added"]
            possible = min(transfer, row[f"{name}: backward"])
            row[f"{name}: hidden, %"] = 100 * hidden / transfer
            row[f"{name}: hidden, % of what backward can hide"] = 100 * hidden / possible
    print_steps(table, "DDP")


SECTIONS = {
    section.__name__: section for section in (bandwidth, transports, fused, links, model, overlap)
}
