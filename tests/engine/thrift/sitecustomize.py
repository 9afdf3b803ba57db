"""Every Python that the engine tests start runs this first. It spares the cores that they share."""

import gc
import os
import time

# Importing vLLM makes millions of objects that stay, and by default a third of it is collections.
gc.set_threshold(200_000)
# vLLM thaws and collects its whole heap at a shutdown, for an engine to follow. Here none does.
gc.unfreeze = lambda: None
# vLLM's scheduler and workers spin on this for a second after each message.
os.sched_yield = lambda: time.sleep(0.0003)
