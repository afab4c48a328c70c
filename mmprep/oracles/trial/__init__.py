"""Before a build, the processor family is tried against the checkpoint's processor and a tiny model of it."""
