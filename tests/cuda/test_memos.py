"""Groupings of an index that stays on the GPU."""

from unittest.mock import patch

import numpy as np
import pytest

from tests.support import memos as checks
from tests.support.gpu import GPU


@pytest.mark.parametrize("name", checks.SORTING)
def test_only_the_first_call_sorts(name):
    import cupy

    with patch.object(cupy, "argsort", wraps=cupy.argsort) as sorts:
        checks.check_that_only_the_first_call_sorts(name, GPU, sorts)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_gradients_do_not_even_send_the_values(reduce):
    def unreadable(backend, shape):
        array = backend.upload(np.zeros(shape, np.float32))
        array.block.unsent = "no array, so sending it fails"
        return array

    checks.check_that_gradients_leave_the_values_unread(reduce, 5, GPU, unreadable)
