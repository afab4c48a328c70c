"""The driver and each worker import this as they start, so that they pay for their first steps side by side."""

import pyarrow as pa

from mmprep.pipeline.stages import probe, read  # noqa: F401

pa.array([0])  # At its first array, PyArrow imports pandas if that is installed.
