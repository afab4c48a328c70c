"""A process may be started with its standard streams closed, as some daemons and schedulers do."""

import os


def fill_standard_descriptors() -> None:
    """Open /dev/null on each of the descriptors 0 to 2 that is closed.

    A new file or pipe gets the lowest free descriptor. On one of these, a library's messages would be written into
    it, and a worker would lose it to its own standard streams.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
