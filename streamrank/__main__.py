"""`python -m streamrank` is the `streamrank` command."""

from streamrank.cli import main

if __name__ == "__main__":
    main(prog_name="streamrank")
