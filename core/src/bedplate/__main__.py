"""`python -m bedplate` is the `bedplate` command."""

from bedplate.cli import main

if __name__ == "__main__":
    main()
