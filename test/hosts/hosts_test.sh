#!/usr/bin/env bash
# Trains across two hosts, alpha and beta: network namespaces joined by a veth pair. They and all processes
# live in namespaces of this script's own, and so end with it.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

skip() {
  echo "skipped: $1"
  echo "<testsuites><testsuite name=\"hosts\"><testcase name=\"hosts\"><skipped message=\"$1\"/></testcase>" \
    "</testsuite></testsuites>" >"${XML_OUTPUT_FILE:-/dev/null}"
  exit 0
}

fail() {
  echo "FAILED: $*"
  tail -n 20 ./*.log
  exit 1
}

if [[ ${1:-} != inside ]]; then
  for tool in ip ss unshare nsenter; do
    command -v "$tool" >/dev/null || skip "$tool is not installed (iproute2, util-linux)"
  done
  isolated=(unshare --map-root-user --net --ipc --pid --fork --kill-child --mount-proc)
  "${isolated[@]}" sh -c 'ip link add name a type veth peer name b && mount -r -t sysfs sysfs /sys' ||
    skip "this user may not make network namespaces with a veth pair"
  exec "${isolated[@]}" "$0" inside
fi

sluice=$PWD/tools/cli/sluice
cd "$TEST_TMPDIR"
export CUDA_VISIBLE_DEVICES='' SLUICE_JOIN_TIMEOUT=30
printf '127.0.0.1 localhost\n10.0.0.1 alpha\nfd00::1 alpha\n' >hosts
seq 20000 >text.txt
cat >job.yaml <<'EOF'
model: {gpt2: {layers: 2, heads: 2, width: 64, context: 32, vocab: 256, dropout: 0.1}}
data: {train: {tokens: {path: text.txt}}, batch: 16}
optimizer: {adamw: {lr: 0.01}, clip_norm: 1}
steps: 6
threads: 1
EOF

declare -A holders pids
on() { nsenter --target "${holders[$1]}" --net --uts --ipc --mount --wd="$PWD" "${@:2}"; }

# make_hosts [UNSHARE FLAG]. UCX finds the network devices in /sys.
make_hosts() {
  local host number=0
  for host in alpha beta; do
    rm -f ready && mkfifo ready
    unshare --net --uts --mount "$@" sh -ec "mount -r -t sysfs sysfs /sys; mount --bind hosts /etc/hosts
      hostname $host; echo >ready; exec sleep infinity" &
    holders[$host]=$!
    read -r <ready
  done
  ip link add name wire netns "${holders[alpha]}" type veth peer name wire netns "${holders[beta]}"
  for host in alpha beta; do
    on $host ip address add "10.0.0.$((++number))/24" dev wire
    on $host ip address add "fd00::$number/64" dev wire nodad || ipv6=false
    on $host ip link set lo up
    on $host ip link set wire up
    # Another network, which is not the job's.
    on $host ip link add name office type veth peer name switch
    on $host ip address add "10.9.$number.1/24" dev office
    on $host ip link set office up
    on $host ip link set switch up
  done
  until on alpha grep -q up /sys/class/net/wire/operstate && on beta grep -q up /sys/class/net/wire/operstate; do
    sleep 0.05
  done
}

sent() { on "$1" cat "/sys/class/net/$2/statistics/tx_bytes"; }

# start HOST ADDRESS RANKS FLAG...: that host's launcher of a job with so many ranks on each.
start() {
  local node=0
  [[ $1 == alpha ]] || node=1
  on "$1" "$sluice" run job.yaml --nnodes 2 --node-rank $node --master-addr "$2" --job-token secret \
    --nproc-per-node "${@:3}" >"$1.log" 2>&1 &
  pids[$1]=$!
}

# expect_same NAME ADDRESS RANKS FLAG...: the weights have the bits that one host gets, and tensors took the wire.
# Only beta is kept to the vector code $isa, which alpha must follow.
expect_same() {
  local name=$1 host before lo_before
  before=$(sent alpha wire) lo_before=$(sent beta lo)
  SLUICE_CPU_ISA=${isa:-} on alpha "$sluice" run job.yaml --out "$name-one" --nproc-per-node $((2 * $3)) "${@:4}" \
    >one.log 2>&1 || fail "$name on one host"
  start alpha "${@:2}" --out "$name-two"
  SLUICE_CPU_ISA=${isa:-} start beta "${@:2}" --out "$name-two"
  for host in alpha beta; do wait "${pids[$host]}" || fail "$name on $host"; done
  cmp "$name"-{one,two}/model.safetensors || fail "$name has other weights on two hosts"
  wire=$(($(sent alpha wire) - before)) loopback=$(($(sent beta lo) - lo_before))
  # In each of the 6 steps, at least the activations between two stages: 16 * 32 * 64 floats.
  ((wire > 6 * 131072)) || fail "$name sent only $wire bytes over the wire"
  echo "$name: same weights; $wire bytes from alpha to beta, $loopback over beta's loopback"
}

listeners_on() { on "$1" ss --no-header --listening --numeric --tcp --udp | awk '{print $5}'; }
await_training() {
  until [[ -s $1/metrics.jsonl ]]; do
    kill -0 $! || fail "$1 did not start"
    sleep 0.05
  done
}

ipv6=true
# With one IPC namespace, UCX alone would take them for one host.
make_hosts
isa=baseline expect_same data 10.0.0.1 1

make_hosts --ipc
expect_same sharded alpha 2 --set 'parallel={shard: parameters}'
((loopback < 10000)) || fail "ranks of one host did not use shared memory"
address=fd00::1
$ipv6 || address=10.0.0.1
expect_same pipeline $address 2 --set 'parallel={tensor: 2, pipeline: 2, micro_batches: 2}'

on alpha "$sluice" run job.yaml --out local --nproc-per-node 2 --master-addr alpha --set steps=1000000 \
  >one.log 2>&1 &
await_training local
listeners=$(listeners_on alpha)
[[ $listeners =~ ^127\.0\.0\.1:[0-9]+$ ]] || fail "a job on one host listens on: $listeners"
# `on` runs in a subshell, whose child is the launcher.
kill -KILL "$(<"/proc/$!/task/$!/children")"

timeout=3
# The master's name still has an old address when beta begins to call. On alpha itself it means loopback, as on Debian.
echo '10.0.0.77 master' >>hosts
start beta master 2 --out cut --set steps=1000000 --set timeout=$timeout
until [[ $(on beta ip neighbour) == *10.0.0.77* ]]; do sleep 0.05; done
echo '10.0.0.1 master' >hosts
echo '127.0.1.1 master' >hosts-of-alpha
on alpha mount --bind hosts-of-alpha /etc/hosts
start alpha master 2 --out cut --set steps=1000000 --set timeout=$timeout
await_training cut
listeners=$(listeners_on alpha | sed 's/:[0-9]*$//' | sort -u; listeners_on beta | sed 's/:[0-9]*$//' | sort -u)
[[ $listeners == $'10.0.0.1\n10.0.0.2' ]] || fail "a job on two hosts listens on: $listeners"
on beta ip link set wire down
cut_at=${EPOCHREALTIME/[.,]/}
for host in alpha beta; do
  status=0
  wait "${pids[$host]}" || status=$?
  ((status == 1)) || fail "$host ended with status $status"
done
milliseconds=$(((${EPOCHREALTIME/[.,]/} - cut_at) / 1000))
grep -E 'on alpha has not heard from rank [23] on beta' alpha.log || fail "alpha does not name beta"
grep -E 'on beta has not heard from rank 0 on alpha' beta.log || fail "beta does not name alpha"
# Beyond the timeout, only the time to exit on a busy machine.
((milliseconds < 1000 * timeout + 3000)) || fail "stopping took $milliseconds ms"
echo "cut: both hosts stopped after $milliseconds ms"
