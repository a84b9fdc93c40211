"""What a server is started with on a GPU that it shares."""

import pytest
import torch

from rljob_api.plan import make_plan
from rljob_api.validation import parse_spec
from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.external.sglang import Sglang
from tests.operator.team import manifest


@pytest.mark.parametrize(("free", "taken"), [(80, 32), (40, 32), (20, 17)])
def test_sglang_gets_its_share_of_the_whole_gpu_however_much_the_trainer_holds(model, monkeypatch, free, taken):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free << 30, 80 << 30))
    spec = parse_spec(manifest("job", generation={"backend": "sglang"})["spec"])
    launch = Sglang().launch(BackendConfig(spec, make_plan(spec).generation, "cuda", print), model, 1, "key")
    (fraction,) = (flag.partition("=")[2] for flag in launch.defaults if flag.startswith("--mem-fraction-static"))
    assert float(fraction) * free == pytest.approx(taken)
