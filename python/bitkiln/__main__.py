import sys

from bitkiln.commands import main

sys.exit(main())
