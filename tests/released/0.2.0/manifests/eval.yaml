# Evaluation only: every sample goes to samples.jsonl, and each source's reward and pass@k to metrics.jsonl.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: eval}
spec:
  algorithm: {name: eval, samplesPerPrompt: 4}
  models:
    actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  rewards:
    - {type: math}
  data:
    eval:
      - {path: sums.csv}
      - {path: stories.csv, columns: {prompt: story, answer: result}}
    systemPrompt: Answer with one number.
  sampling: {maxNewTokens: 48, temperature: 0.7}
  evaluation: {postProcess: "report:unsolved"}
  files: [eval-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: eval-files}
data:
  report.py: |
    def unsolved(samples):
        """Gets every sample, as in samples.jsonl. What it returns is logged under eval/."""
        rows = {(sample["source"], sample["row"]) for sample in samples}
        solved = {(sample["source"], sample["row"]) for sample in samples if sample["reward"] == 1}
        return {"unsolved_rows": len(rows - solved)}
  sums.csv: |
    question,answer
    What is 2 + 6?,8
    What is 15 - 6?,9
    What is 8 * 4?,32
  stories.csv: |
    story,result
    A shelf holds 4 red books and 5 blue books. How many books is that?,9
    A bus has 12 passengers and 5 get off. How many are left?,7
    Each of 3 boxes holds 6 eggs. How many eggs are there?,18
