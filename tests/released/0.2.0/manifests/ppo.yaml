# PPO with a critic, a per-token KL penalty and a classifier as the reward.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: ppo}
spec:
  algorithm:
    name: ppo
    samplesPerPrompt: 4
    klCoefficient: 0.02
    normalizeRewards: true
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 5.0e-5, warmupSteps: 2}
    critic:                       # the actor's starting weights with a value head
      optimizer: {learningRate: 1.0e-5}
  rewards:
    - {type: model, path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
  data:
    train: [{path: openings.csv}]
  sampling: {maxNewTokens: 12}
  batchSize: 8
  steps: 15
  files: [ppo-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ppo-files}
data:
  openings.csv: |
    prompt
    This morning I saw
    On the way home we passed
    In the middle of the square stood
    She opened the box and found
    Behind the house there was
    For my birthday I got
    At the market he bought
    From the window you can see
