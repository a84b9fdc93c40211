# An algorithm of your own: sample several completions, and imitate each prompt's best. The model learns to use numbers.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: custom-algorithm}
spec:
  algorithm:
    name: best_of_n:BestOfN
    calls: [actor_gen, actor_train]
    samplesPerPrompt: 8
    args: {minReward: 0.01}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 5.0e-5}
  rewards:
    - {type: python, function: "my_rewards:digits"}
  data:
    train: [{path: openings.csv}]
  sampling: {maxNewTokens: 12}
  batchSize: 4
  steps: 10
  files: [custom-algorithm-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: custom-algorithm-files}
data:
  best_of_n.py: |
    import torch
    from rljob_worker.algorithms import Algorithm, Update


    class BestOfN(Algorithm):
        def prepare(self, batch, models):
            rewards = batch.per_sequence["reward"].tolist()
            best = [max(group, key=rewards.__getitem__) for group in batch.group_members()]
            return batch.select([index for index in best if rewards[index] >= self.settings.args["minReward"]])

        def updates(self, batch):
            for part in self.mini_batches(batch):
                # The loss sees only pieces of `part`, so its denominator is worked out here.
                ones = torch.ones(int(part.loss_lengths.sum()))
                yield Update("actor", part.with_per_token(weight=ones / len(ones)), self.loss)

        def loss(self, batch, outputs):
            return -(outputs.logprobs * batch.per_token["weight"]).sum()

        def measure(self, update, outputs):
            self.stats.mean("imitated_reward", update.batch.per_sequence["reward"])
  my_rewards.py: |
    def digits(completions, **columns):
        return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]
  openings.csv: |
    prompt
    The town has
    The ticket costs
    The match ended
    The bridge is
    The train leaves
    The company sold
    The record stands at
    The tower was built
