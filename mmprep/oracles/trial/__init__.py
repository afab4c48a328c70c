"""The processor family proves itself here, in a worker, against a checkpoint's processor and a small model of it."""
