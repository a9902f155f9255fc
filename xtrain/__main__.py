"""`python -m xtrain` is the `xtrain` command."""

from xtrain.cli import main

if __name__ == "__main__":
    main()
