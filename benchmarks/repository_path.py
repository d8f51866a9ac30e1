"""Import this module to put the repository root on `sys.path`, so that a script can import `tests.helpers`."""

import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]

sys.path.insert(1, str(REPOSITORY_ROOT))
