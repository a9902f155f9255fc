"""The whole op suite again, and random programs. Nearly every test compiles something new."""

import pytest

from tests.core.test_attention import test_an_option, test_keys_of_another_length  # noqa: F401
from tests.core.test_functions import *  # noqa: F403
from tests.core.test_integers import (  # noqa: F401
    test_expressions_agree_with_pytorch,
    test_formulas_have_the_special_functions,
    test_large_document_ids_stay_apart,
    test_the_primitives_move_and_add_integers_exactly,
)
from tests.core.test_ops import *  # noqa: F403
from tests.fusion import test_random_programs as programs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(device, seed):
    programs.test_with_kernels(device, seed)
