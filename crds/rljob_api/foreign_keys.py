"""Our field for each of TRL's and verl's settings, for those who bring a configuration along."""

from collections.abc import Iterator
from typing import Any

_OPTIMIZER = "models.actor.optimizer"
# Our field, then how the value differs if it does, and their keys. verl's go by the last part of their path.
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
    ("algorithm.lossAveraging", "token, sequence or constant"): "loss_type loss_agg_mode",
    ("algorithm.advantageScale", "group, batch or none"): "scale_rewards norm_adv_by_std_in_grpo",
    ("algorithm.ratioLevel", ""): "importance_sampling_level",
    ("algorithm.maskTruncated", ""): "mask_truncated_completions",
    ("algorithm.entropyCoefficient", ""): "entropy_coef entropy_coeff",
    ("algorithm.importanceWeightCap", ""): "vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
    "rollout_is_threshold",
    ("algorithm.gaeLambda", ""): "lam",
    ("algorithm.valueClip", ""): "cliprange_value",
    ("algorithm.normalizeRewards", ""): "whiten_rewards",
    ("models.actor.path", ""): "model_name_or_path",
    ("models.actor.revision", ""): "model_revision",
    ("models.actor.dtype", ""): "bf16 fp16 torch_dtype",
    ("models.actor.backend", ""): "strategy",
    ("models.actor.activationCheckpointing", ""): "gradient_checkpointing enable_gradient_checkpointing",
    ("models.actor.lora", ""): "use_peft peft_config",
    ("models.actor.lora.rank", ""): "lora_r lora_rank",
    ("models.actor.lora.alpha", ""): "lora_alpha",
    ("models.actor.lora.targetModules", ""): "lora_target_modules target_modules",
    (f"{_OPTIMIZER}.learningRate", ""): "learning_rate lr",
    (f"{_OPTIMIZER}.weightDecay", ""): "weight_decay",
    (f"{_OPTIMIZER}.beta1", ""): "adam_beta1",
    (f"{_OPTIMIZER}.beta2", ""): "adam_beta2",
    (f"{_OPTIMIZER}.epsilon", ""): "adam_epsilon",
    (f"{_OPTIMIZER}.maxGradNorm", ""): "max_grad_norm grad_clip clip_grad",
    (f"{_OPTIMIZER}.schedule", ""): "lr_scheduler_type warmup_style",
    (f"{_OPTIMIZER}.warmupSteps", ""): "warmup_steps lr_warmup_steps",
    (f"{_OPTIMIZER}.warmupRatio", ""): "warmup_ratio lr_warmup_steps_ratio",
    (f"{_OPTIMIZER}.minLearningRateRatio", ""): "min_lr_ratio",
    ("sampling.maxNewTokens", ""): "max_completion_length max_response_length response_length",
    ("sampling.topP", ""): "top_p",
    ("sampling.topK", "0 is no limit"): "top_k",
    ("data.train", "a list of sources, each with a path"): "train_files dataset_name",
    ("data.eval", "a list of sources, each with a path"): "val_files",
    ("data.maxTokens", ""): "max_length max_prompt_length",
    ("data.overlong", "drop, truncate or fail"): "filter_overlong_prompts truncation",
    ("data.shuffle", ""): "shuffle_dataset",
    ("data.chatTemplate", ""): "chat_template_path custom_chat_template",
    ("data.chatTemplateArgs", ""): "chat_template_kwargs apply_chat_template_kwargs",
    ("rewards", "each has a function and a weight"): "reward_funcs reward_weights custom_reward_function",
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
    ("resumeFrom.path", ""): "resume_from_checkpoint resume_from_path",
    ("evaluation.everySteps", ""): "eval_steps test_freq",
    ("evaluation.samplesPerPrompt", ""): "num_generations_eval",
    ("logging", "it has tensorboard and wandb"): "report_to logger",
}
OUR_FIELDS = {key.replace("_", ""): ours for ours, keys in _FIELDS.items() for key in keys.split()}
_MOST_NAMED = 12


def our_field(key: str, value: Any, algorithm: str) -> str | None:
    """A sentence that names it. Of a whole section of theirs, it names each setting that we have a field for."""
    found = list(_settings(key, value))[:_MOST_NAMED]
    return " ".join(_sentence(path, algorithm) for path in found) or None


def _settings(path: str, value: Any) -> Iterator[str]:
    if _last_part(path) in OUR_FIELDS:
        yield path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _settings(f"{path}.{key}", item)


def _sentence(path: str, algorithm: str) -> str:
    field, difference = OUR_FIELDS[_last_part(path)]
    if "critic" in path.split("."):
        field = field.replace("models.actor", "models.critic")
    if field == "algorithm.klCoefficient" and algorithm in ("dpo", "onlineDpo"):
        field = "algorithm.beta"
    return f"For `{path[:80]}`, write spec.{field}{f' ({difference})' if difference else ''}."


def _last_part(path: str) -> str:
    """In snake_case or in camelCase."""
    return path.rpartition(".")[2].replace("_", "").lower()
