"""The program `fedweave`."""

import gc


def main() -> None:
    gc.set_threshold(50_000)  # at Python's default, collecting among torch's imports takes most of a second
    from fedweave.cli.app import app

    app(prog_name="fedweave")


if __name__ == "__main__":
    main()
