"""`python -m gradwire` is the `gradwire` command."""

import sys

from gradwire._command import main

sys.exit(main())
