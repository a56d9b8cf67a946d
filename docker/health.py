#!/usr/bin/env python3
"""The image's health check: exits with 0 if the server in this container is ready."""

import http.client
import os
import ssl
import sys


def ready(server: http.client.HTTPConnection) -> bool:
    server.request("GET", "/readyz")
    return server.getresponse().status == 200


def main() -> int:
    address = ("127.0.0.1", int(os.environ["GRADWIRE_PORT"]))
    try:
        return not ready(http.client.HTTPConnection(*address))
    except ConnectionResetError:
        # So a server with TLS answers plain HTTP. Its flags cannot be seen from here.
        # The certificate is for its public name, and no secret is sent, so it is not checked.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return not ready(http.client.HTTPSConnection(*address, context=context))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"the server does not answer: {error}")
