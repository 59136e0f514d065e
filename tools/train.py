"""Run `selfsup train`. This script follows the OpenMMLab layout."""

import sys

from selfsup.cli.main import main

if __name__ == '__main__':
    main(['train', *sys.argv[1:]])
