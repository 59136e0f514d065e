"""Entry point of `python -m selfsup`."""

from selfsup.cli.main import main

if __name__ == '__main__':
    main()
