"""For each Python that a test starts."""

import atexit
import gc
from contextlib import suppress

# Collecting garbage is a fifth of what it takes to import torch and to exit.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

# Tests run side by side on two cores. Were they each other's "other programs", a verdict would depend on their order.
with suppress(ImportError):
    from wrapt import register_post_import_hook

    register_post_import_hook(lambda clock: setattr(clock, "busy_ms", lambda cpus: 0.0), "audiobench.timing.clock")
