# Online DPO: each prompt's best sample is paired with its worst. The model learns to ask questions.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: online-dpo}
spec:
  algorithm: {name: onlineDpo, samplesPerPrompt: 8, beta: 0.1}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 5.0e-5}
  rewards:
    - {type: python, function: "my_rewards:asks"}
  data:
    train: [{path: openings.csv}]
  sampling: {maxNewTokens: 12}
  batchSize: 4
  steps: 12
  files: [online-dpo-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: online-dpo-files}
data:
  my_rewards.py: |
    def asks(completions, **columns):
        return [float("?" in completion) for completion in completions]
  openings.csv: |
    prompt
    So why
    But how
    And what
    Then where
    "Well, who"
    But when
    So which
    And is
