"""The kernel on the CPU: vector primitives, the loops built from them, and their Python face."""
