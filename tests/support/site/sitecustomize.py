"""This folder is on the PYTHONPATH of the processes that tests start."""

import shortcuts

shortcuts.take_on_import()
