import sys

from cbf_guard.cli import main

sys.exit(main())
