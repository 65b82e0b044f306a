import sys

from bitkiln._commands import main

sys.exit(main())
