"""The identity of a model's folder. No torch here."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch

import xxhash

from rljob_api.plan import Replica
from rljob_worker.output.store import Store
from rljob_worker.weights.files import CODE_FILES, CONFIG, GENERATION_CONFIG, TOKENIZER_FILES, weight_files


@dataclass(frozen=True)
class ModelFiles:
    """The files that a replica reads."""

    field: str
    weights: list[str]
    others: list[str]

    @classmethod
    def find(cls, replica: Replica, store: Store) -> "ModelFiles":
        names, model = store.children(), replica.model
        patterns = [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *([CODE_FILES] if model.trust_remote_code else [])]
        others = [name for name in names if any(fnmatch(name, each) for each in patterns) and store.is_file(name)]
        return cls(replica.field, [] if model.random_weights else weight_files(names, store.read), others)

    def weights_identity(self, checksums: Mapping[str, str], seed: int) -> str:
        if not self.weights:
            return f"random, from seed {seed}"
        return xxhash.xxh3_128_hexdigest(json.dumps([checksums[name] for name in self.weights]).encode())

    def others_identity(self, checksums: Mapping[str, str]) -> dict[str, str]:
        return {f"{self.field}: {name}": checksums[name] for name in self.others}
