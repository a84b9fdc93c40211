"""Our field for each of TRL's and verl's settings, for those who bring a configuration along."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.alias_generators import to_snake

from rljob_api.spec.algorithm import SETTINGS

_OPTIMIZER = "models.actor.optimizer"
# Our field, then how the value differs if it does, and their keys. A key goes by the end of its path.
_FIELDS: dict[tuple[str, str], str] = {
    ("algorithm.name", ""): "adv_estimator",
    ("algorithm.klCoefficient", ""): "beta kl_coef kl_loss_coef",
    ("algorithm.klPlacement", "loss or reward"): "use_kl_loss use_kl_in_reward",
    ("algorithm.klEstimator", "low_var_kl is k3"): "kl_loss_type kl_penalty kl_estimator",
    ("algorithm.samplesPerPrompt", ""): "num_generations n",
    ("algorithm.clipLow", ""): "epsilon cliprange clip_ratio clip_ratio_low",
    ("algorithm.clipHigh", ""): "epsilon_high clip_ratio_high",
    ("algorithm.updateEpochs", ""): "num_iterations num_ppo_epochs ppo_epochs",
    ("algorithm.miniBatches", "it counts the updates in a step"): "ppo_mini_batch_size num_mini_batches "
    "steps_per_generation",
    ("algorithm.lossAveraging", "token, sequence or constant; cispo is a policyLoss"): "loss_type loss_agg_mode",
    ("algorithm.policyLoss", "clip or cispo"): "loss_mode",
    ("models.teacher.path", ""): "teacher_model_name_or_path",
    ("algorithm.advantageScale", "group, batch or none"): "scale_rewards norm_adv_by_std_in_grpo",
    ("algorithm.ratioLevel", ""): "importance_sampling_level",
    ("algorithm.maskTruncated", ""): "mask_truncated_completions",
    ("algorithm.entropyCoefficient", ""): "entropy_coef entropy_coeff",
    ("algorithm.importanceWeightCap", ""): "vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
    "rollout_is_threshold",
    ("algorithm.gaeLambda", ""): "lam",
    ("algorithm.valueClip", ""): "cliprange_value",
    ("algorithm.normalizeRewards", ""): "whiten_rewards",
    ("models.actor.path", ""): "model_name_or_path model.path",
    ("models.reference.path", ""): "ref.model.path",
    ("models.actor.revision", ""): "model_revision",
    ("models.actor.dtype", ""): "bf16 fp16 torch_dtype",
    ("models.actor.backend", ""): "strategy",
    ("models.actor.activationCheckpointing", ""): "gradient_checkpointing enable_gradient_checkpointing",
    ("models.actor.lora", ""): "use_peft peft_config",
    ("models.actor.lora.rank", ""): "lora_r lora_rank lora.r",
    ("models.actor.lora.alpha", ""): "lora_alpha",
    ("models.actor.lora.targetModules", ""): "lora_target_modules target_modules",
    (f"{_OPTIMIZER}.learningRate", ""): "learning_rate lr",
    (f"{_OPTIMIZER}.weightDecay", ""): "weight_decay",
    (f"{_OPTIMIZER}.beta1", ""): "adam_beta1",
    (f"{_OPTIMIZER}.beta2", ""): "adam_beta2",
    (f"{_OPTIMIZER}.beta1", "and beta2"): "optimizer.betas optim.betas",
    (f"{_OPTIMIZER}.epsilon", ""): "adam_epsilon optimizer.eps optim.eps",
    (f"{_OPTIMIZER}.maxGradNorm", ""): "max_grad_norm grad_clip clip_grad",
    (f"{_OPTIMIZER}.schedule", ""): "lr_scheduler_type warmup_style",
    (f"{_OPTIMIZER}.warmupSteps", ""): "warmup_steps lr_warmup_steps",
    (f"{_OPTIMIZER}.warmupRatio", ""): "warmup_ratio lr_warmup_steps_ratio",
    (f"{_OPTIMIZER}.minLearningRateRatio", ""): "min_lr_ratio",
    ("sampling.maxNewTokens", ""): "max_completion_length max_response_length response_length max_tokens",
    ("sampling.temperature", ""): "temperature",
    ("sampling.topP", ""): "top_p",
    ("sampling.topK", "0 is no limit"): "top_k",
    ("data.train", "a list of sources, each with a path"): "train_files dataset_name",
    ("data.eval", "a list of sources, each with a path"): "val_files",
    ("data.maxTokens", ""): "max_length max_prompt_length max_seq_length max_seq_len",
    ("data.overlong", "drop, truncate or fail"): "filter_overlong_prompts truncation",
    ("data.shuffle", ""): "shuffle_dataset",
    ("data.chatTemplate", ""): "chat_template_path custom_chat_template",
    ("data.chatTemplateArgs", ""): "chat_template_kwargs apply_chat_template_kwargs",
    ("rewards", "each has a function and a weight"): "reward_funcs reward_weights custom_reward_function",
    ("rewards", "one of type model"): "reward_model.model.path reward_model_path",
    ("agent.tools", "each names a function"): "tools",
    ("agent.environments", "each names a factory"): "environment_factory",
    ("agent.maxTurns", "it also counts the last turn, whose calls are not run"): "max_tool_calling_iterations",
    ("steps", ""): "max_steps total_training_steps",
    ("epochs", ""): "num_train_epochs total_epochs",
    ("batchSize", ""): "train_batch_size",
    ("batchSize", "it counts a step's rows, over all devices"): "per_device_train_batch_size generation_batch_size "
    "gradient_accumulation_steps",
    ("maxTokensPerMicroBatch", "it counts tokens"): "ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu",
    ("allocation", "as in vllm.d2m2p1+d4m1p1"): "n_gpus_per_node nnodes tensor_model_parallel_size vllm_mode "
    "vllm_tensor_parallel_size",
    ("generation.backend", "vllm"): "use_vllm",
    ("checkpoint.everySteps", ""): "save_steps save_freq",
    ("checkpoint.keep", ""): "save_total_limit max_actor_ckpt_to_keep",
    ("checkpoint.keepBest", "a metric such as eval/reward"): "metric_for_best_model load_best_model_at_end",
    ("export.push.repository", "as owner/name"): "hub_model_id push_to_hub",
    ("resumeFrom.path", ""): "resume_from_checkpoint resume_from_path",
    ("evaluation.everySteps", ""): "eval_steps test_freq",
    ("evaluation.samplesPerPrompt", ""): "num_generations_eval",
    ("logging", "it has tensorboard, wandb and mlflow"): "report_to logger",
}
OUR_FIELDS = {key.replace("_", ""): ours for ours, keys in _FIELDS.items() for key in keys.split()}
_MOST_NAMED = 12


def our_field(section: str, key: str, value: Any, algorithm: str) -> str | None:
    """A sentence that names it. Of a whole section of theirs, it names each setting that we have a field for.

    `section` is the path of ours in which the key stands.
    """
    found = list(_settings(section, _as_written(key), value))[:_MOST_NAMED]
    return " ".join(_sentence(section, path, algorithm) for path in found) or None


def _as_written(key: Any) -> str:
    """YAML reads verl's `n` as false."""
    return "n" if str(key).lower() == "false" else str(key)


def _settings(section: str, path: str, value: Any) -> Iterator[str]:
    if _look_up(section, path):
        yield path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _settings(section, f"{path}.{_as_written(key)}", item)


def _sentence(section: str, path: str, algorithm: str) -> str:
    field, difference = _look_up(section, path)[0]
    if "critic" in f"{section}.{path}".split("."):
        field = field.replace("models.actor", "models.critic")
    if field == "algorithm.klCoefficient" and algorithm in ("dpo", "onlineDpo"):
        field = "algorithm.beta"
    owner, _, setting = field.partition(".")
    if owner == "algorithm" and algorithm in SETTINGS and to_snake(setting) not in {"name", *SETTINGS[algorithm]}:
        return f"{algorithm} has no setting like `{path[:80]}`; remove it."
    return f"For `{path[:80]}`, write spec.{field}{f' ({difference})' if difference else ''}."


def _look_up(section: str, path: str) -> Sequence[tuple[str, str]]:
    """Our fields for the ends of a path in snake_case or in camelCase, for the longest end first."""
    parts = f"{section}.{path}".replace("_", "").lower().split(".")
    ends = (".".join(parts[start:]) for start in range(len(parts)))
    return [OUR_FIELDS[end] for end in ends if end in OUR_FIELDS]
