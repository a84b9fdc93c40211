apiVersion: v2
name: rljob
description: RL post-training of language models on Kubernetes, from one manifest
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
