"""The CustomResourceDefinition."""

from rljob_api.crd.immutability import immutability_rule
from rljob_api.crd.schema import Schema, flat_schema, spec_schema, structural
from rljob_api.spec.job import GROUP, KIND, MAX_NAME_LENGTH, NAME_PATTERN, PLURAL, VERSION
from rljob_api.status import JobStatus

_RULES = "x-kubernetes-validations"
_NAME_RULE = {
    "rule": f"self.metadata.name.size() <= {MAX_NAME_LENGTH} && self.metadata.name.matches('{NAME_PATTERN}')",
    "message": f"metadata.name must be at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, "
    "starting with a letter: it goes into the host names of the job's pods.",
}
_HAS_SERVERS = "(has(self.allocation) && self.allocation.contains('+'))"
_CHOOSES_SERVERS = "(has(self.devices) && has(self.algorithm.maxStaleness) && self.algorithm.maxStaleness > 0)"
_SPEC_RULES = [
    # Without this, `kubectl scale` could make a running job invalid.
    (
        ".generation.replicas",
        "!has(self.generation) || !has(self.generation.replicas) || " + _HAS_SERVERS,
        "it needs generation servers, and this allocation has none. Use one such as hf.d1m1p1+d1m1p1.",
    ),
    (
        ".generation.autoscale",
        f"!has(self.generation) || !has(self.generation.autoscale) || {_HAS_SERVERS} || {_CHOOSES_SERVERS}",
        "it needs generation servers, and this allocation has none. Use one such as hf.d1m1p1+d1m1p1.",
    ),
    (
        ".generation.autoscale.maxReplicas",
        "!has(self.generation) || !has(self.generation.autoscale) || !has(self.generation.autoscale.minReplicas) || "
        "self.generation.autoscale.minReplicas <= self.generation.autoscale.maxReplicas",
        "is less than minReplicas. Raise it.",
    ),
    (".epochs", "!has(self.steps) || !has(self.epochs)", "steps is set too. Keep one of them."),
    (
        ".models.actor",
        "has(self.models.actor.path) != has(self.models.actor.fromJob)",
        "give either path, a hub name or a folder, or fromJob.",
    ),
]
_COLUMNS = [
    ("Phase", "string", ".status.phase", 0),
    ("Step", "integer", ".status.progress.step", 0),
    ("Total", "integer", ".status.progress.totalSteps", 0),
    ("Reward", "number", ".status.progress.metrics.reward", 0),
    ("Loss", "number", ".status.progress.metrics.loss", 1),
    ("Restarts", "integer", ".status.restarts", 0),
    ("Servers", "integer", ".status.readyReplicas", 1),
    ("Reason", "string", ".status.reason", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Output", "string", ".status.outputUri", 1),
]


def definition() -> Schema:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.generation.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": priority}
            for name, kind, path, priority in _COLUMNS
        ],
        "schema": {
            "openAPIV3Schema": {
                "description": "Post-training of a language model, with its trainer and generation pods.",
                "type": "object",
                "required": ["spec"],
                "properties": {
                    "apiVersion": {"type": "string"},
                    "kind": {"type": "string"},
                    "metadata": {"type": "object"},
                    "spec": _spec(),
                    "status": _status(),
                },
                _RULES: [_NAME_RULE],
            }
        },
    }
    names = {"kind": KIND, "listKind": f"{KIND}List", "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["rlj"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def _spec() -> Schema:
    flat = spec_schema()
    rules = [{"fieldPath": path, "rule": rule, "message": message} for path, rule, message in _SPEC_RULES]
    return structural(flat, with_defaults=True) | {
        "description": "What to train, and on what.",
        _RULES: [*rules, immutability_rule(flat)],
    }


def _status() -> Schema:
    status: Schema = structural(flat_schema(JobStatus)) | {
        "description": "How the job is doing. The operator writes it."
    }
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    # It has one writer, so the API server need not track who owns each field. That was a quarter of a write's cost.
    return status | {"x-kubernetes-map-type": "atomic"}
