"""A sampler for each op, in one file for each family. Every file here is read."""

from tests.support import modules_of
from tests.support.sampling import SAMPLERS

modules_of(__name__)


def samplers(*dtypes):
    """Pairs of an op and a dtype that it takes."""
    return [(op, dtype) for op in SAMPLERS for dtype in dtypes if SAMPLERS[op].takes(dtype)]
