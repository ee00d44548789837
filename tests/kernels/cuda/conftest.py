import pytest
import torch

from layershift.kernels.cuda import launch

# Triton either interprets or compiles, for the whole process.
HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def interpreted(monkeypatch):
    if HAS_GPU:
        pytest.skip("a GPU runs these kernels instead; hide it to interpret them")
    from tests.kernels.cuda.guard import guarded_launch

    monkeypatch.setattr(launch, "launcher", guarded_launch)
    torch.use_deterministic_algorithms(True)  # which fills every new tensor with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("interpreted")
    elif not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    return request.param
