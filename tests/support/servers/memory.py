"""Reads the weights out of a running backend's own memory, for a Llama on one device."""

import json
import urllib.request
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin_rank import _Rank

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def let_builtin_show_its_weights(monkeypatch):
    """It has no route for that, so the servers that are forked from now on save them after each load."""

    def load_and_save(rank, folder, step):
        load(rank, folder, step)
        torch.save(_weights_of(rank._decoder._model), folder.parent / "in-memory.pt")

    load = _Rank._load
    monkeypatch.setattr(_Rank, "_load", load_and_save)


def _weights_of(model: GenerationModel):
    linear = {f"{name}.weight": each.matrix.split(each._widths)[at] for name, (each, at) in model._places.items()}
    return dict(model.module.named_parameters()) | linear


def weights_in_memory(backend, server_pid, scratch, like):
    """Under the names of `like`, and in its shapes."""
    if backend == "hf":
        found = torch.load(Path(scratch, "in-memory.pt"))
        return {name: found[name] for name in like}
    commands = (process.cmdline() for process in psutil.Process(server_pid).children(recursive=True))
    command = next(words for words in commands if any(word.startswith("--port=") for word in words))
    options = dict(word.split("=", 1) for word in command if "=" in word)

    def post(route, **body):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {options.get('--admin-api-key')}"}
        url = f"http://127.0.0.1:{options['--port']}{route}"
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            return json.load(response)

    if backend == "sglang":  # it answers in float32, which holds every bfloat16 exactly
        rows = {name: post("/get_weights_by_name", name=name, truncate_size=len(each)) for name, each in like.items()}
        return {name: torch.tensor(rows[name]).to(each.dtype) for name, each in like.items()}
    (folder := Path(scratch, "in-memory")).mkdir(exist_ok=True)
    post("/collective_rpc", method="save_sharded_state", kwargs={"path": str(folder)})
    found = {name: tensor for path in folder.iterdir() for name, tensor in load_file(path).items()}
    found.setdefault("model.embed_tokens.weight", found["lm_head.weight"])  # of tied ones it saves one
    for name in list(found):
        for fused, parts in _FUSED.items():
            if fused in name:
                names = [name.replace(fused, part) for part in parts]
                found |= zip(names, found[name].split([len(like[each]) for each in names]), strict=True)
    return {name: found[name][: len(each)] for name, each in like.items()}  # it pads the vocabulary
