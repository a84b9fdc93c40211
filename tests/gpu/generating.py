import torch

from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.modeling.loading import load_config, named_weights
from tests.support.tiny import plain_model, tiny_tokenizer


def gpu_decoder(folder, gpu, cache_tokens=4096):
    decoder = Decoder(GenerationModel(load_config(folder), torch.bfloat16, gpu), tiny_tokenizer(), cache_tokens, 4096)
    decoder.load_weights(named_weights(plain_model(folder)), 0)
    return decoder
