#!/usr/bin/env bash
# Usage: slurm.sh COMMAND...
# Runs COMMAND on the head node of a real Slurm cluster, whose two workers are node1 and node2.
# It needs root, iproute2, slurmctld, slurmd, slurm-client and libpmix-dev. This Slurm checks no
# credentials, so the nodes are namespaces with no route out, and they all end with COMMAND.
set -euo pipefail
if ((BASHPID != 1)); then
  exec setpriv --pdeathsig KILL unshare --net --mount --pid --mount-proc --kill-child "$0" "$@"
fi

mount -t tmpfs tmpfs /run
state=/run/cluster
mkdir -p $state/{node1,node2}
printf '%s\n' '127.0.0.1 localhost' '10.9.0.1 head' '10.9.0.11 node1' '10.9.0.12 node2' >$state/hosts
mount --bind $state/hosts /etc/hosts

export SLURM_CONF=$state/slurm.conf
echo CgroupPlugin=cgroup/v1 >$state/cgroup.conf # without which slurmd does not start
cat >$SLURM_CONF <<CONF
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
TmpFS=/dev/shm
StateSaveLocation=$state
SlurmctldPidFile=$state/pid
SlurmctldLogFile=$state/log
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n/pid
SlurmdLogFile=$state/%n/log
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
CONF

ip link add switch up type bridge
while read -r address node; do
  ip netns add "$node"
  ip link add "$node" up master switch type veth peer eth0 netns "$node"
  ip -n "$node" address add "$address/24" dev eth0
  ip -n "$node" link set eth0 up
  ip -n "$node" link set lo up
done < <(tail -n +2 $state/hosts)

# Runs a command on the node $1, with a name and shared memory of its own.
on() {
  ip netns exec "$1" unshare --uts --ipc sh -c \
    'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"' "$@"
}

on head slurmctld -D &>/dev/null &
for node in node1 node2; do on $node slurmd -D &>/dev/null & done
on head timeout 60 sh -c 'until [ "$(sinfo -h -t idle -o %D)" = 2 ]; do sleep 0.5; done' ||
  { tail $state/log $state/*/log; exit 1; }
on head "$@"
