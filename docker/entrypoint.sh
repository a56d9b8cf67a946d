#!/bin/sh
# In a container the server listens beyond loopback, which needs a key. The first start makes one.
set -eu

# A signal waits for the steps below, so that a key that has been made is also shown.
stopped=
trap 'stopped=143' TERM
trap 'stopped=130' INT

case "${1:-}" in
keys | backup | check | openapi | --help | -h | --version) ;;
*)
    known=$(gradwire-server keys list)
    if [ -z "$known" ]; then
        key=$(gradwire-server keys create admin --admin)
        echo "The admin key, shown only this once: $key"
    fi
    ;;
esac
trap 'exit 143' TERM
trap 'exit 130' INT
[ -z "$stopped" ] || exit "$stopped"
exec gradwire-server "$@"
