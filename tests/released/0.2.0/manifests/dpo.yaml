# DPO on preference pairs: short answers over padded ones. The reference is the actor's starting weights.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: dpo}
spec:
  algorithm: {name: dpo, beta: 0.1}
  models:
    actor:
      path: HuggingFaceTB/SmolLM2-135M-Instruct
      optimizer: {learningRate: 1.0e-5}
  data:
    train: [{path: train.csv}]
    eval: [{path: held-out.csv}]
    systemPrompt: Answer the question.
  batchSize: 4
  epochs: 3
  files: [dpo-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: dpo-files}
data:
  train.csv: |
    prompt,chosen,rejected
    What is the capital of Spain?,Madrid.,What a great question! The capital of Spain is Madrid.
    What do cows drink?,Water.,I would be happy to help with that. Cows drink water.
    How many days has a week?,Seven.,That is an interesting one! A week has seven days.
    Which metal is liquid at room temperature?,Mercury.,Thanks for asking! That metal would be mercury.
    What is the opposite of cold?,Hot.,Let me think about that for you. The opposite is hot.
    Which ocean is the largest?,The Pacific.,What a great question! The largest one is the Pacific.
    What is ten minus four?,Six.,I would be happy to work that out. The result is six.
    Which season follows winter?,Spring.,Thanks for asking! After winter comes spring.
  held-out.csv: |
    prompt,chosen,rejected
    What is the capital of Japan?,Tokyo.,That is an interesting one! The capital of Japan is Tokyo.
    How many sides has a square?,Four.,I would be happy to help with that. It has four sides.
