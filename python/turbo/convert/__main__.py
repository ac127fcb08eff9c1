import sys

from turbo.convert.cli import main

sys.exit(main())
