"""`python -m uniperceiver`."""

import sys

from uniperceiver.cli import main

sys.exit(main())
