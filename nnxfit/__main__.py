"""`python -m nnxfit`."""

from nnxfit._report.command import main

if __name__ == "__main__":
    main()
