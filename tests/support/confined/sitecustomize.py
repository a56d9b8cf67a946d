"""Lets a Python process reach one address only. Python imports this file from PYTHONPATH."""

import os
import sys


def _refuse_other_addresses(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        address = arguments[1][:2]
    elif event == "socket.getaddrinfo":
        address = arguments[:2]
    else:
        return
    if ":".join(map(str, address)) != os.environ.get("TEST_SERVER"):
        raise PermissionError(f"an example may reach only the test's server, and not {address}")


sys.addaudithook(_refuse_other_addresses)
