"""The parts of the Docker image, run without Docker."""

import subprocess
import sys

from tests.support import ROOT
from tests.support.server import clean_environment


def is_healthy(server):
    environment = clean_environment(GRADWIRE_PORT=str(server.port))
    return not subprocess.call([sys.executable, ROOT / "docker/health.py"], env=environment)
