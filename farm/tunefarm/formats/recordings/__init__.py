"""Files of measured trials: reading CSV, T4 and Kernel Tuner's caches, and writing them."""
