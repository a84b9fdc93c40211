# Teaches distilgpt2 to continue film reviews on a positive note. It takes a few minutes on two CPU cores.
#
#   rljob run examples/sentiment.yaml          on this machine
#   kubectl apply -f examples/sentiment.yaml   on a cluster
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: sentiment
spec:
  algorithm:
    name: grpo
    samplesPerPrompt: 8
    klCoefficient: 0.02 # keeps the text natural
    klPlacement: reward
  allocation: d1m1p1 # hf.d1m1p1+d1m1p1 moves generation to a pod of its own
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 1.0e-4, warmupSteps: 3}
  rewards:
    - type: model
      name: positive
      path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: POSITIVE
  data:
    train:
      - path: openings.jsonl
  sampling:
    maxNewTokens: 16
  steps: 25
  batchSize: 4
  files: [sentiment-data]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sentiment-data
data:
  openings.jsonl: |
    {"prompt": "The plot was"}
    {"prompt": "I thought the cast"}
    {"prompt": "The acting in this film"}
    {"prompt": "The ending felt"}
    {"prompt": "Overall the movie"}
    {"prompt": "The soundtrack was"}
    {"prompt": "I watched it twice and"}
    {"prompt": "The director has"}
    {"prompt": "The script is"}
    {"prompt": "My first impression was"}
    {"prompt": "The dialogue sounded"}
    {"prompt": "The special effects were"}
    {"prompt": "This sequel is"}
    {"prompt": "The lead actress"}
    {"prompt": "The pacing of the story"}
    {"prompt": "After the first hour I"}
    {"prompt": "The cinematography is"}
    {"prompt": "The villain was"}
    {"prompt": "I went in expecting"}
    {"prompt": "The opening scene"}
    {"prompt": "Compared to the book, the film"}
    {"prompt": "The characters are"}
    {"prompt": "The jokes were"}
    {"prompt": "My family thought it"}
    {"prompt": "The second half was"}
    {"prompt": "The editing is"}
    {"prompt": "As a thriller it"}
    {"prompt": "The costumes looked"}
    {"prompt": "I left the theater"}
    {"prompt": "The main character"}
    {"prompt": "The love story is"}
    {"prompt": "Honestly, this show"}
    {"prompt": "The final episode was"}
    {"prompt": "The animation looks"}
    {"prompt": "The writing felt"}
    {"prompt": "For a low budget film it"}
    {"prompt": "The action scenes were"}
    {"prompt": "The supporting actors"}
    {"prompt": "I have to say the movie"}
    {"prompt": "The twist at the end"}
    {"prompt": "The music in this film"}
    {"prompt": "This documentary is"}
    {"prompt": "The first season was"}
    {"prompt": "The performances are"}
    {"prompt": "The whole thing was"}
    {"prompt": "The remake turned out"}
    {"prompt": "What I remember most is"}
    {"prompt": "The story itself is"}
    {"prompt": "The camera work was"}
    {"prompt": "In the end, I found it"}
    {"prompt": "The voice acting is"}
    {"prompt": "This comedy was"}
    {"prompt": "The sets and scenery"}
    {"prompt": "The message of the film"}
    {"prompt": "Watching this movie was"}
    {"prompt": "The leading man is"}
    {"prompt": "The last twenty minutes"}
    {"prompt": "My friends said it was"}
    {"prompt": "The atmosphere is"}
    {"prompt": "All in all, it was"}
