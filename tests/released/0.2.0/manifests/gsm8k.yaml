# GRPO on grade-school maths, with four vLLM servers running ahead of four training GPUs.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: gsm8k
spec:
  algorithm:
    name: grpo
    samplesPerPrompt: 8
    maxStaleness: 1
  allocation: vllm.d4m1p1+d4m1p1
  models:
    actor:
      path: Qwen/Qwen2.5-1.5B-Instruct
      optimizer: {learningRate: 1.0e-6, schedule: cosine, warmupRatio: 0.03}
  rewards:
    - type: math
  data:
    train:
      - {path: openai/gsm8k, subset: main, split: train}
    eval:
      - {path: openai/gsm8k, subset: main, split: test, limit: 200}
    systemPrompt: Think step by step, and put the final answer in \boxed{}.
  sampling:
    maxNewTokens: 1024
  steps: 200
  batchSize: 64
  checkpoint: {everySteps: 20, keep: 2}
  evaluation: {everySteps: 20}
  accelerator: nvidia.com/gpu
