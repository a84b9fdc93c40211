# GRPO that also trains on the most instructive of its earlier rollouts, with a hook that adds a metric.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: replay-and-hooks}
spec:
  algorithm: {name: grpo, samplesPerPrompt: 8}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 5.0e-5}
  rewards:
    - {type: python, function: "recipe:short_words"}
  data:
    train: [{path: openings.csv}]
  sampling: {maxNewTokens: 12}
  batchSize: 2
  steps: 10
  replay: {keepSteps: 3, fromStep: 2, select: "recipe:widest_spread"}
  hooks: {afterStep: "recipe:throughput"}
  logging: {profileSteps: [2]}
  files: [replay-and-hooks-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: replay-and-hooks-files}
data:
  recipe.py: |
    from statistics import pstdev


    def short_words(completions, **columns):
        return [sum(len(word) <= 3 for word in text.split()) / 12 for text in completions]


    def widest_spread(step, fresh, kept):
        """This step's groups, and the kept one whose rewards differ most."""
        kept.sort(key=lambda group: pstdev(sample.rewards["short_words"] for sample in group.samples))
        return fresh + kept[-1:]


    def throughput(step, metrics):
        return {"time/tokens_per_second": metrics["tokens"] / metrics["step_seconds"]}
  openings.csv: |
    prompt
    Once upon a time
    The old dog
    When it rains
    My best friend
