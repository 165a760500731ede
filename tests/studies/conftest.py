import pytest

STUDY = """
Study.runs = ['fm', 'cafm', 'broken', 'orphan']
Study.seeds = [1, 2]
DATA = @Ring()
REFERENCE = %DATA
STEPS = 12
BATCH = 16
Evaluation.samples = 50
Execution.previews = 10
Sampling.sampler = @Euler()
Euler.steps = 2

Trial.file = 'gin/toy/fm.gin'
cafm/Trial.file = 'gin/toy/cafm.gin'
cafm/Trial.init = 'fm'
cafm/Trial.grid = {'CAFM.contrastive': [@Hinge(), @LeastSquares()]}
cafm/STEPS = 10
broken/Optimizer.rate = 1e30
broken/Trial.seeds = [1]
orphan/Trial.init = 'broken'
orphan/Trial.seeds = [1]
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.gin").write_text(STUDY)
    return tmp_path / "study.gin"
