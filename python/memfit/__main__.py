"""The `memfit` command, which hands over to the native program inside this package."""

import os
import sys

PROGRAM = os.path.join(os.path.dirname(__file__), "_native", "memfit")


def _main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["model"]:
        arguments.insert(1, f"--python={sys.executable}")
    try:
        os.execv(PROGRAM, ["memfit", *arguments])
    except OSError as error:
        print(f"memfit: cannot start {PROGRAM} ({error.strerror}); reinstall memfit", file=sys.stderr)
        sys.exit(4)


if __name__ == "__main__":
    _main()
