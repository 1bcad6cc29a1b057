"""For each Python that a test starts."""

import atexit
import gc
import os
from contextlib import suppress

# Collecting garbage is a fifth of what it takes to import torch and to exit.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

# Tests run side by side on two cores. Were they each other's "other programs", a verdict would depend on their order.
with suppress(ImportError):
    from blank_plots import save_blank
    from wrapt import register_post_import_hook

    if "BLANK_PLOTS" in os.environ:
        register_post_import_hook(lambda module: setattr(module.Figure, "savefig", save_blank), "matplotlib.figure")
    register_post_import_hook(lambda clock: setattr(clock, "busy_ms", lambda cpus: 0.0), "audiobench.timing.clock")
