"""Whether a job can train on images. Only its data tells that it has any."""

import json
from functools import partial

from rljob_api.errors import ManifestError
from rljob_api.model_fit import ARCHITECTURES_FILE, Config
from rljob_api.plan import Plan, Replica
from rljob_api.spec import RLJobSpec

MAX_THUMBNAIL_BYTES = 10 << 10  # of all those in a line of samples.jsonl
_BACKENDS = ("hf", "fsdp", "mock", "mock_train")
UNSEEN = "the model sees no images. Use a vision-language model, or set data.ignoreImages if it need not see them."
_OR_IGNORE = "If the model need not see them, set data.ignoreImages."


def sees_images(replica: Replica) -> bool:
    """In a job that has some. A reward model gets the text alone."""
    return replica.role in ("actor", "reference")


def is_blind(config: Config | None) -> bool:
    """Whether a model is known to take only text. Then a row's `image` is an ordinary column, with a warning."""
    return config is not None and not config.get("vision_config")


def check_images(spec: RLJobSpec, plan: Plan, where: str) -> None:
    """`where` is a row that has an image."""

    refuse = partial(_refusal, where)
    if spec.agent:
        raise refuse("spec.agent", f"an agent's episodes show the model none. Remove spec.agent. {_OR_IGNORE}")
    if spec.algorithm.name == "rewardModel":
        raise refuse("spec.algorithm.name", f"a reward model sees none. Use dpo. {_OR_IGNORE}")
    if any(replica.role == "critic" for replica in plan.replicas):
        raise refuse("spec.algorithm.name", f"a critic sees none. Use grpo. {_OR_IGNORE}")
    if spec.models.teacher:
        raise refuse("spec.models.teacher", f"a teacher sees none. Use grpo. {_OR_IGNORE}")
    if spec.rehearsal:
        raise refuse("spec.rehearsal", "a rehearsal's model has no vision tower. Try the job with steps: 1 instead.")
    if not spec.data.apply_chat_template:
        raise refuse("spec.data.applyChatTemplate", "only the chat template gives it a place. Remove the setting.")
    check_image_layouts(plan, where)


def check_image_layouts(plan: Plan, where: str) -> None:
    refuse = partial(_refusal, where)
    for replica in filter(sees_images, plan.replicas):
        layout = replica.layout
        if replica.backend not in _BACKENDS:
            raise refuse(f"{replica.field}.backend", f"{replica.backend} is given none. Use fsdp.")
        if (split := layout.tensor * layout.pipeline * layout.context) > 1:
            nearest = f"d{layout.data * split}"
            raise refuse("spec.allocation", f"a model that sees them is not split by m, p or c. Train on {nearest}.")
    if (generation := plan.generation) and generation.backend == "hf" and generation.devices_each > 1:
        nearest = f"d{generation.layout.data * generation.devices_each}"
        raise refuse("spec.allocation", f"the built-in generator is then not split by m. Generate on {nearest}.")


def _refusal(where: str, field: str, problem: str) -> ManifestError:
    return ManifestError(f"{field}: {where} has an image, and {problem}")


def check_sight(field: str, config: Config, where: str) -> None:
    """Refuses a model that would not see that row's image."""
    kind, known = config.get("model_type"), json.loads(ARCHITECTURES_FILE.read_bytes())
    if not config.get("vision_config"):
        problem = f"a {kind} model sees none"
    elif "images" not in known.get(kind, ()):
        problem = f"RLJob cannot show them to a {kind} model"
    else:
        return
    fix = f"Use a model such as Qwen3-VL, Qwen3.5, Gemma 3 or SmolVLM. {_OR_IGNORE}"
    raise ManifestError(f"{field}: {where} has an image, and {problem}. {fix}")


def without_images(spec: RLJobSpec) -> list[str]:
    """Warnings for a job whose data has none."""
    idle = {
        "models.actor.freezeVision": spec.models.actor.freeze_vision,
        "data.processorArgs": spec.data.processor_args,
    }
    return [f"spec.{field}: the data has no images, so it does nothing. Remove it." for field in idle if idle[field]]
