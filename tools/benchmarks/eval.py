"""`selfsup eval`, where OpenMMLab users look for it."""

import sys

from selfsup.cli.main import main

if __name__ == '__main__':
    main(['eval', *sys.argv[1:]])
