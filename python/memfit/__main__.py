"""The `memfit` command, which hands over to the native program inside this package."""

import os
import sys


def _main() -> None:
    program = os.path.join(os.path.dirname(__file__), "_native", "memfit")
    try:
        os.execv(program, ["memfit", *sys.argv[1:]])
    except OSError as error:
        print(f"memfit: cannot start {program} ({error.strerror}); reinstall memfit", file=sys.stderr)
        sys.exit(4)


if __name__ == "__main__":
    _main()
