"""`selfsup test`, where OpenMMLab users look for it."""

import sys

from selfsup.cli.main import main

if __name__ == '__main__':
    main(['test', *sys.argv[1:]])
