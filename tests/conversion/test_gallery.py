"""The research models take few operations on an H100, and the gallery says how many."""

import pytest

from fusedlinear_bench import gallery
from fusedlinear_bench.research_models import MODELS
from support import ROOT

pytestmark = pytest.mark.slow

# The most operations in bfloat16 and in float32.
TARGETS = {
    name: most
    for names, most in {
        "nerfacto_colour pinn torchrl sac_actor pyg_mlp neural_ode channel_mlp": (1, 1),
        "ppo": (2, 2),
        "nerf": (2, 14),
        "siren_meta mbpo locomotion ani": (1, 6),
        "rtdl_resnet": (2, 7),
        "deeponet maf tdmpc2_dynamics tdmpc2_q diffusion_policy": (5, 6),
        "meshgraphnet pointnet tabm": (6, 9),
        "sae bert_ffn": (3, 5),
        "deepsdf": (18, 20),
        "pinn_residual": (45, 45),
    }.items()
    for name in names.split()
}
OVER_IN_FLOAT32 = {"tdmpc2_dynamics": 7}  # the page says why


@pytest.fixture(scope="module")
def counts():
    return {name: gallery.count(name) for name in MODELS}


def test_each_model_meets_its_target(counts):
    assert {name: each.bfloat16 for name, each in counts.items() if each.bfloat16 > TARGETS[name][0]} == {}
    over = {name: each.float32 for name, each in counts.items() if each.float32 > TARGETS[name][1]}
    assert over == OVER_IN_FLOAT32 and over.keys() <= gallery.REMARKS.keys()


def test_the_geometric_means_meet_theirs(counts):
    assert gallery.times_fewer(counts.values(), "bfloat16") >= 4
    assert gallery.times_fewer(counts.values(), "float32") >= 3


def test_the_page_is_up_to_date(counts):
    written = (ROOT / "docs" / "gallery.md").read_text()
    assert written == gallery.page(counts), "run python -m fusedlinear_bench.gallery docs/gallery.md"
