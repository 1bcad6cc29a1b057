"""The log of decisions that a user may dispute. `AUDIOBENCH_DEBUG=1` shows it, in every process that inherits that."""

import logging
import os

log = logging.getLogger("audiobench.debug")
log.propagate = False  # a script that logs its own debugging has not asked for ours

if os.environ.get("AUDIOBENCH_DEBUG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("audiobench[%(process)d] %(module)s: %(message)s"))
    log.addHandler(_handler)
    log.setLevel(logging.DEBUG)
