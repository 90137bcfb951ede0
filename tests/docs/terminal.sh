# shellcheck shell=bash
# Lets one shell stand for all of a reader's terminals. Its arguments are the command's path and a folder for logs.
set -euo pipefail
program=$1 logs=$2 started=0

# Stops what runs in the background, the latest first, and shows its logs. Each must stop cleanly.
finish() {
    local status=$?
    for job in $(jobs -rp | tac); do
        { kill "$job" && wait "$job"; } || status=$?
    done
    find "$logs" -type f -exec tail -n 30 {} + >&2
    exit "$status"
}
trap finish EXIT

# Leaves a command running in the background, once it has written the text.
start() {
    local text=$1 log=$logs/$((++started))
    shift
    "$program" "$@" >"$log" 2>&1 </dev/null &
    until grep -qsE "$text" "$log"; do
        kill -0 $! || grep -qE "$text" "$log"
        sleep 0.1
    done
}

tunefarm() {
    echo "tunefarm $*" >&2
    case $1 in
        tracker) start 'listening on|standing by' "$@" ;;
        agent) start joined "$@" ;;
        dashboard) start '^http' "$@" ;;
        *) "$program" "$@" | tee "$logs/printed" && test -s "$logs/printed" ;;
    esac
}

# What the last command printed, and a word of the line that registers a host.
printed() { cat "$logs/printed"; }
join_word() { cut -d ' ' -f "$1" "$TUNEFARM_HOME/join" | cut -d = -f 2; }
