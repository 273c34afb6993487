"""`python -m dsquant`."""

import sys

from dsquant.cli import main

sys.exit(main())
