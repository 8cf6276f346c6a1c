"""`flower-supernode`, made to end when its loop does. After an error it would live on, deaf, in its HTTP thread."""

import os
import traceback

from flwr.supernode.cli import flower_supernode

if __name__ == "__main__":
    try:
        flower_supernode()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
