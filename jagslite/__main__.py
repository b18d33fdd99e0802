"""`python -m jagslite` is the `jagslite` command."""

from jagslite.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
