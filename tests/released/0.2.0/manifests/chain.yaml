# RLHF in four jobs, each reading an earlier one's model through `fromJob`:
# SFT teaches the format, with kind and curt replies alike; a reward model learns to prefer the kind ones;
# PPO moves the SFT model toward them; and an eval job samples the result on messages that it has not seen.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: chain-sft}
spec:
  algorithm: {name: sft}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 2.0e-4, schedule: linear}
  data:
    train:
      - {path: replies.csv, name: kind, columns: {completion: kind}}
      - {path: replies.csv, name: curt, columns: {completion: curt}}
    promptTemplate: "Customer: {message}\nAgent:\n"
  batchSize: 8
  epochs: 5
  files: [chain-files]
---
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: chain-reward}
spec:
  algorithm: {name: rewardModel}
  models:
    actor:
      fromJob: chain-sft
      optimizer: {learningRate: 5.0e-5}
  data:
    train: [{path: replies.csv, columns: {chosen: kind, rejected: curt}}]
    eval: [{path: held-out.csv, columns: {chosen: kind, rejected: curt}}]
    promptTemplate: "Customer: {message}\nAgent:\n"
  batchSize: 6
  epochs: 3
  files: [chain-files]
---
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: chain-ppo}
spec:
  algorithm: {name: ppo, samplesPerPrompt: 4, klCoefficient: 0.05, normalizeRewards: true}
  models:
    actor:
      fromJob: chain-sft
      optimizer: {learningRate: 2.0e-5}
  rewards:
    - {type: model, name: kindness, fromJob: chain-reward}
  data:
    train: [{path: replies.csv}]
    eval: [{path: held-out.csv}]
    promptTemplate: "Customer: {message}\nAgent:\n"
  sampling: {maxNewTokens: 16}
  batchSize: 6
  steps: 8
  evaluation: {samplesPerPrompt: 8}
  files: [chain-files]
---
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: chain-eval}
spec:
  algorithm: {name: eval, samplesPerPrompt: 8}
  models:
    actor: {fromJob: chain-ppo}
  rewards:
    - {type: model, name: kindness, fromJob: chain-reward}
  data:
    eval: [{path: held-out.csv}]
    promptTemplate: "Customer: {message}\nAgent:\n"
  sampling: {maxNewTokens: 16}
  files: [chain-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: chain-files}
data:
  replies.csv: |
    message,kind,curt
    My parcel is late.,I am sorry. I will track it for you.,That is not my problem.
    The mug arrived broken.,I am sorry. I will send you a new one.,That is your own fault.
    I was charged twice.,I am sorry. I will refund you today.,No. Go and ask your bank.
    I forgot my password.,Happy to help. I will send you a link.,That is your own fault.
    The shirt is too small.,Happy to help. I will swap it for you.,No. Go and buy another.
    Nobody answers the phone.,I am sorry. I will call you today.,That is not my problem.
    I got the wrong book.,I am sorry. I will send the right one.,No. Go and read it anyway.
    Can I change my address?,Happy to help. I will change it now.,No. Go away.
    The lamp does not work.,I am sorry. I will replace it for you.,That is your own fault.
    Where is my receipt?,Happy to help. I will send you a copy.,That is not my problem.
    I want to cancel my order.,Happy to help. I will cancel it now.,No. Go away.
    A screw is missing.,I am sorry. I will send you one today.,No. Go and find one.
  held-out.csv: |
    message,kind,curt
    The box was empty.,I am sorry. I will send it again.,That is not my problem.
    Can I return these shoes?,Happy to help. I will send you a label.,No. Go and wear them.
    My voucher was refused.,I am sorry. I will fix it for you.,That is your own fault.
