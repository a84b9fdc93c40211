# A reward model from preference pairs. Another job uses it as `rewards: [{type: model, fromJob: reward-model}]`.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: reward-model}
spec:
  algorithm: {name: rewardModel}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 5.0e-5}
  data:
    train: [{path: train.jsonl}]
    eval: [{path: held-out.jsonl}]
  batchSize: 4
  epochs: 4
  files: [reward-model-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: reward-model-files}
data:
  train.jsonl: |
    {"prompt": "The soup was", "chosen": " rich and delicious.", "rejected": " cold and disgusting."}
    {"prompt": "Our room was", "chosen": " clean and lovely.", "rejected": " dirty and awful."}
    {"prompt": "The waiter was", "chosen": " kind and helpful.", "rejected": " rude and useless."}
    {"prompt": "The view was", "chosen": " wonderful.", "rejected": " terrible."}
    {"prompt": "The bed was", "chosen": " soft, and I slept well.", "rejected": " hard, and I slept badly."}
    {"prompt": "Breakfast was", "chosen": " fresh and tasty.", "rejected": " stale and bland."}
    {"prompt": "The tour was", "chosen": " great fun.", "rejected": " a boring waste."}
    {"prompt": "The garden was", "chosen": " beautiful and calm.", "rejected": " ugly and noisy."}
  held-out.jsonl: |
    {"prompt": "The coffee was", "chosen": " excellent.", "rejected": " horrible."}
    {"prompt": "The staff were", "chosen": " warm and friendly.", "rejected": " lazy and nasty."}
