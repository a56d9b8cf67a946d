#!/bin/sh
# In a container the server listens beyond loopback, which needs a key. The first start makes one.
set -eu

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
exec gradwire-server "$@"
