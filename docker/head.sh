#!/bin/sh
# The server must be on a node of its cluster, so the head runs beside it, and is started again if it ends.
set -eu

head="$(hostname):6379"
while :; do
    gradwire-server node --head "$head" --cpus "${GRADWIRE_HEAD_CPUS:-0}" || sleep 2
done &
export GRADWIRE_RAY="$head"
exec gradwire-entrypoint "$@"
