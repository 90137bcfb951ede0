"""The `tunefarm` command's entry point."""

import gc
import sys


def main() -> None:
    try:
        from tunefarm.cli.streams import guard_streams  # Imported here, so that an early Ctrl-C prints no traceback.

        guard_streams()
        from tunefarm.cli.main import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Collecting every module on the way out would add a tenth to a short command.


if __name__ == "__main__":
    main()
