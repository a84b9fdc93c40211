"""What the engine tests share: a way to name a case, the batches, and the losses."""

from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.distributed.checkpoint as dcp

from rljob_api.allocation import parse_allocation
from rljob_api.backends import check_backend
from rljob_api.plan import Replica
from rljob_api.spec.models import ModelSpec
from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Tokens
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.create import create_engine
from rljob_worker.modeling.outputs import Wants
from tests.support.cluster.programs import unavailable
from tests.support.megatron_on_cpu import let_megatron_run_on_cpu
from tests.support.tiny import random_groups

LEARNING_RATE = 1e-2
TEMPERATURE = 0.7
WANTS = Wants(entropy=True, logit_range=True)
# The large epsilon keeps rounding noise in a gradient near zero from becoming a whole step.
OPTIMIZER = {"weightDecay": 0.1, "maxGradNorm": 0.5, "epsilon": 1e-4, "beta1": 0.8, "beta2": 0.5}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SIZES = {
    "qwen3_moe": {**_EXPERTS, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "granitemoe": {**_EXPERTS, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "gpt_oss": {**_EXPERTS, "sliding_window": 6},
    "mixtral": {"num_local_experts": 6},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "qwen3_5_text": {
        "full_attention_interval": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma3_text": {"sliding_window": 6, "sliding_window_pattern": 2},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
}


@dataclass(frozen=True)
class Case:
    backend: str = "hf"
    allocation: str = "d1"
    architecture: str = "llama"
    head: str = "language"
    tied: bool = True
    settings: dict = field(default_factory=dict, hash=False)  # more of the model's section in the manifest
    label: str = ""

    @property
    def layout(self):
        return parse_allocation(self.allocation).layout("actor_train")

    def __str__(self):
        tying = "tied" if self.tied else "untied"
        return "-".join(filter(None, [self.backend, self.allocation, self.architecture, self.head, tying, self.label]))

    def engine(self, ranks, folder, trained=True, role="actor", seed=0, max_tokens=24, **config):
        if self.backend == "megatron":
            let_megatron_run_on_cpu()
        if self.backend == "deepspeed":
            # torch computes in float16 on any processor, if slowly.
            import_module("deepspeed").get_accelerator().is_fp16_supported = lambda: True
        model = ModelSpec.model_validate({"path": str(folder), "optimizer": OPTIMIZER} | self.settings)
        check_backend("spec.models.actor", self.backend, self.layout, model)
        calls = ("actor_train", "actor_inf") if trained else ("ref_inf",)
        replica = Replica(role, role, "spec.models.actor", model, self.layout, self.backend, calls)
        return create_engine(EngineConfig(replica, folder, self.head, max_tokens, seed, TEMPERATURE, **config), ranks)


def require(*backends):
    for library in {"deepspeed", "megatron"}.intersection(backends):
        if not find_spec(library):
            unavailable(f"{library} is not installed")


def zero(stage, dtype="float32", **offload):
    settings = {"dtype": dtype, "backendOptions": {"zero_optimization": {"stage": stage, **offload}}}
    return {"settings": settings, "label": "-".join([f"zero{stage}", dtype, *offload])}


def step_groups():
    """Three steps: a batch that divides among no number of ranks, one that leaves ranks with no loss, and a third."""
    no_loss = Tokens(list(range(10, 40)), [False] * 30)
    return [
        random_groups([(5, 3, 9, 1), (2, 17), (7, 4, 6), (3, 2)], seed=1),
        [[no_loss], *random_groups([(4, 6)], seed=2)],
        random_groups([(9, 30), (1, 5, 5, 8), (6, 1)], seed=3),
    ]


def batch_of(groups):
    batch = Batch.of(groups)
    tokens, sequences = int(batch.loss_mask.sum()), len(batch)
    return batch.with_per_token(weight=torch.linspace(0.5, 1.5, tokens) / tokens).with_per_sequence(
        weight=torch.linspace(0.5, 1.5, sequences) / sequences
    )


def loss_of(batch, outputs):
    """It differs for each token and sequence, so that no mix-up cancels out."""
    if len(outputs.scores):
        return (batch.per_sequence["weight"] * (outputs.scores[:, 0] - 1).square()).sum()
    if len(outputs.values):
        return (batch.per_token["weight"] * (outputs.values - 1).square()).sum()
    return (batch.per_token["weight"] * -(outputs.logprobs + 0.1 * outputs.entropies)).sum()


def train(engine, groups, loss=loss_of):
    return engine.train_batch(batch_of(groups), loss, LEARNING_RATE, WANTS)


def weights_of(engine):
    return {name: weight.to("cpu", copy=True) for name, weight in engine.weights()}


def save(engine, folder):
    dcp.save({"model": engine.state()}, checkpoint_id=folder)


def restore(engine, folder):
    state = {"model": engine.state()}
    dcp.load(state, checkpoint_id=folder)
    engine.load_state(state["model"])
    return engine


def assert_close(actual, expected, tolerance, what=""):
    """Relative to the whole tensor's size."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape, what
    error, size = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * size + 1e-7, f"{what}: off by {error:.3g} in {size:.3g}"


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
