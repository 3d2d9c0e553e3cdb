"""`python -m dunnock` is the command line."""

import sys

from dunnock.cli.main import main

sys.exit(main())
