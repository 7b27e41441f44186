#!/usr/bin/env bash
# cluster.sh FOLDER MIN_JOB_AGE: a one-node SLURM with two fake GPUs, until standard input closes.
# Run as root inside new network, mount and host-name namespaces, so that it touches nothing else.
set -euo pipefail
home=$1

ip link set lo up
ip address add 127.0.0.2/8 dev lo # the daemons refuse to start with 127.0.0.1 alone
hostname localhost
mkdir "$home"/{etc,state,spool}
mount --bind "$home/etc" /etc/slurm # the executor plugin drops SLURM_CONF
mount -t tmpfs none /run
mkdir /run/munge
for number in 0 1; do mknod "$home/gpu$number" c 1 3; done

echo "Name=gpu Type=a100-80gb File=$home/gpu[0-1]" > /etc/slurm/gres.conf
cat > /etc/slurm/slurm.conf << END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MinJobAge=$2
AuthInfo=cred_expire=5
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=sched_interval=2
GresTypes=gpu
NodeName=localhost CPUs=16 RealMemory=200000 Gres=gpu:a100-80gb:2
PartitionName=other Nodes=ALL Default=YES
PartitionName=chosen Nodes=ALL
PartitionName=urgent Nodes=ALL PriorityTier=9
END

mungekey --create --keyfile="$home/key"
munged --foreground --force --key-file="$home/key" --seed-file="$home/seed" &
until munge --no-input > /dev/null; do sleep 0.1; done
slurmctld -D &
slurmd -D &
read -r || true
