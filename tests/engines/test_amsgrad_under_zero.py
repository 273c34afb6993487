import pytest

from tests.engines.deepspeed_jobs import make_config
from tests.engines.test_deepspeed_training import interrupted_and_not
from tests.support import assert_identical

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("stage", "offload"), [(2, True), (3, False)])
def test_the_maximum_is_kept_and_resumes_bit_for_bit(ranks, tmp_path, stage, offload):
    config = make_config(stage, "bf16", offload, amsgrad=True)
    first, second = ranks(2).run(interrupted_and_not, config, str(tmp_path))
    assert_identical(first[0], second[0])
    assert 6 < first[1] < 6.3
