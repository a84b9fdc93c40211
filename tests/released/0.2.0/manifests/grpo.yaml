# GRPO with DAPO's settings on small sums: a checked answer, plus a reward of your own for keeping it short.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: grpo}
spec:
  algorithm:
    name: grpo
    samplesPerPrompt: 8
    clipHigh: 0.28
    miniBatches: 2
    maskTruncated: true
    resampleRounds: 1
  models:
    actor:
      path: HuggingFaceTB/SmolLM2-135M-Instruct
      optimizer: {learningRate: 1.0e-5}
  rewards:
    - {type: math}
    - {type: python, function: "my_rewards:brevity", weight: 0.2}
  data:
    train: [{path: train.csv}]
    eval: [{path: held-out.csv}]
    systemPrompt: Answer with one number.
  sampling: {maxNewTokens: 24}
  batchSize: 4
  steps: 8
  evaluation: {samplesPerPrompt: 8}
  files: [grpo-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: grpo-files}
data:
  my_rewards.py: |
    def brevity(completion_ids, **columns):
        return [1 / len(ids) for ids in completion_ids]
  train.csv: |
    question,answer
    What is 3 + 4?,7
    What is 9 - 5?,4
    What is 6 * 2?,12
    What is 8 + 7?,15
    What is 12 - 3?,9
    What is 5 * 5?,25
    What is 11 + 6?,17
    What is 14 - 8?,6
    What is 4 * 7?,28
    What is 13 + 9?,22
    What is 20 - 7?,13
    What is 3 * 6?,18
  held-out.csv: |
    question,answer
    What is 5 + 6?,11
    What is 10 - 2?,8
    What is 7 * 3?,21
    What is 9 + 7?,16
