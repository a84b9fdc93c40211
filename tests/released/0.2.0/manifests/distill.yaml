# On-policy distillation. The first job makes a teacher with a manner of its own. The student never sees those
# replies: it writes its own, and the teacher says how likely it finds each token. Watch eval/teacher_kl fall.
# With a teacher that exists, keep only the second job, and give models.teacher a path or a url.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: distill-teacher}
spec:
  algorithm: {name: sft}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 1.0e-4}
  data:
    train: [{path: replies.csv}]
  batchSize: 8
  epochs: 6
  files: [distill-files]
---
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: distill}
spec:
  algorithm: {name: distill, samplesPerPrompt: 8}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 1.0e-4}
    teacher: {fromJob: distill-teacher}
  data:
    train: [{path: prompts.csv}]
    eval: [{path: held-out.csv}]
  sampling: {maxNewTokens: 6}
  batchSize: 6
  steps: 16
  evaluation: {samplesPerPrompt: 16, everySteps: 8}
  files: [distill-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: distill-files}
data:
  replies.csv: |
    prompt,completion
    My bike is broken.," I am sorry to hear that."
    The train was late.," I am sorry about the delay."
    My dog is ill.," I hope he gets well soon."
    The shop was closed.," I am sorry to hear that."
    My phone is lost.," I hope you find it soon."
    The roof is leaking.," I can help you with that."
    My exam went badly.," I am sorry to hear that."
    The printer is jammed.," I can help you with that."
  prompts.csv: |
    prompt
    My car is broken.
    The bus was late.
    My cat is ill.
    The bank was closed.
    My wallet is lost.
    The tap is dripping.
    My cake is burnt.
    The heating is off.
    My knee is sore.
    The concert was cancelled.
    My screen is cracked.
    The milk is sour.
  held-out.csv: |
    prompt
    My watch is broken.
    The flight was delayed.
    My keys are missing.
    The door is stuck.
    My plant is dying.
    The soup was cold.
