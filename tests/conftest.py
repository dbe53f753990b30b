import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or UMAP's idle threads starve the other test process
settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def small_budget(monkeypatch):
    import cellferry as cf

    monkeypatch.setattr(cf.settings, "memory_budget", 100_000)


@pytest.fixture
def gpu(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.setattr("cellferry.ot._devices._gpu", lambda: torch.device("cpu"))
    elif not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
