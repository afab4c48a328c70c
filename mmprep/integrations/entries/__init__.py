"""A launcher runs these files by path, once for each device.

That puts their folder first on `sys.path`, so they cannot lie beside our modules that have the trainers' own names.
"""
