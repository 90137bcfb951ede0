"""Products whose constant stays narrow in memory, and is decoded in registers."""
