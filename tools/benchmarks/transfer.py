"""`selfsup transfer`, where OpenMMLab users look for it."""

import sys

from selfsup.cli.main import main

if __name__ == '__main__':
    main(['transfer', *sys.argv[1:]])
