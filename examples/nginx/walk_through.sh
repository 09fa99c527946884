#!/bin/sh
# Follows one pod from its manifest to a running process, and then resizes it while it runs.
# It has a cluster of its own, which is removed afterwards.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
unset SLOTYARD_ACCESS SLOTYARD_ADDRESS
SLOTYARD_HOME=$(mktemp -d)
export SLOTYARD_HOME
daemons=
trap 'kill $daemons 2>/dev/null || :; wait; rm -rf "$SLOTYARD_HOME"' EXIT
trap 'exit 130' HUP INT TERM

start() {
    slotyard "$@" 2>"$SLOTYARD_HOME/$1.log" &
    daemons="$! $daemons"
}
show() {
    printf '\n$ slotyard %s\n' "$*"
    slotyard "$@"
}
# Repeats a verb until its output has some text.
await() {
    text=$1
    shift
    deadline=$(($(date +%s) + 60))
    until slotyard "$@" 2>&1 | grep -q "$text"; do
        if [ "$(date +%s)" -gt "$deadline" ]; then
            echo "error: 'slotyard $*' never said $text" >&2
            tail "$SLOTYARD_HOME"/*.log >&2
            exit 1
        fi
        sleep 0.2
    done
}

start jobmanager --cluster-id mycluster --queues "$here/queues.yaml"
start shim
await healthy shim --check

# There is no node yet, so the pod's request waits in root.yunikorn, and in the root above it.
show apply -f "$here/nginx.yaml"
show queues

start taskmanager --name lab5 --slots 2 --memory 4Gi
await "runs on" logs 1
show queues
show status nginx_2019_01_22_00001
show pods
show logs 1
show delete nginx_2019_01_22_00001
await Completed status nginx_2019_01_22_00001

for daemon in shim jobmanager; do
    printf '\nThe log of the %s:\n' "$daemon"
    grep -E 'nginx|root\.yunikorn' "$SLOTYARD_HOME/$daemon.log"
done

# With a multiplier of 2, the same request gets 1 CPU and 2048000000 bytes.
show config apply "$here/queues_doubled.yaml"
show apply -f "$here/nginx.yaml"
await "holds.*2048000000" logs nginx

# Up by a command, and down by applying smaller requests. Each new request is doubled too.
show resize nginx_2019_01_22_00001 --cpus 1 --memory 2G --wait
await "holds.*4000000000" logs nginx
sed 's/500m/250m/; s/1024M/256M/' "$here/nginx.yaml" >"$SLOTYARD_HOME/smaller.yaml"
show apply -f "$SLOTYARD_HOME/smaller.yaml"
await "holds.*512000000" logs nginx
show status nginx_2019_01_22_00001
show logs nginx
