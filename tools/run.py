"""`cafm train` for a checkout: python tools/run.py --gin=FILE [--set 'NAME=VALUE'] [--out DIR]."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from cafm.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
