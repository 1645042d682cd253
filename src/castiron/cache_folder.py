"""Where castiron keeps what it can make again."""

import os
from typing import Final

FOLDER_VARIABLE: Final = "CASTIRON_CACHE_DIR"


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get(FOLDER_VARIABLE) or os.path.join(home, "castiron")
