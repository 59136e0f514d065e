"""Run `selfsup test`. This script follows the OpenMMLab layout."""

import sys

from selfsup.cli.main import main

if __name__ == '__main__':
    main(['test', *sys.argv[1:]])
