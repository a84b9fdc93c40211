"""Tiny random models of real architectures, with a byte-level tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from rljob_worker.core.records import Tokens

BOS, EOS, TURN = 0, 1, 2
VOCABULARY = 264
DENSE = ("gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def tiny_tokenizer(chat=True):
    """One token a byte. Like Llama's, it adds BOS itself and so does its template; it pads with EOS."""
    specials = ["<s>", "</s>", "<|turn|>", *(f"<|spare{n}|>" for n in range(VOCABULARY - 259))]
    vocabulary = {token: index for index, token in enumerate([*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def tiny_model(folder, architecture="llama", head="language", tied=True, layers=2, seed=0, chat=True, **config):
    """Saves the model and its tokenizer, and returns the folder."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "tie_word_embeddings": tied,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    if architecture in ("gpt2", "gpt_neox", "distilbert"):
        del settings["num_key_value_heads"], settings["head_dim"]
    if head != "language":
        settings["num_labels"] = 1
    kind = transformers.AutoModelForCausalLM if head == "language" else transformers.AutoModelForSequenceClassification
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        kind.from_config(transformers.AutoConfig.for_model(architecture, **settings | config)).save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return folder


def shake(folder):
    """Moves every weight a little. A new model's biases are 0 and its norms' weights 1, which would hide their loss."""
    model, generator = plain_model(folder), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return folder


def plain_model(folder, head="language"):
    """The model as transformers runs it, for tests to compare with."""
    kind = transformers.AutoModelForCausalLM if head == "language" else transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def plain_logprobs(model, sequence, temperature=1.0):
    """One unpacked sequence's log-probabilities, for its tokens with a loss."""
    ids = torch.tensor(sequence.ids)
    logprobs = (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[torch.tensor(sequence.loss_mask[1:], dtype=torch.bool)]


def completed(prompt, completion):
    return Tokens([*prompt, *completion], [False] * len(prompt) + [True] * len(completion))


def random_groups(shapes, seed=0):
    """Groups of random sequences. Each shape is a prompt's length followed by its completions' lengths."""
    generator = torch.Generator().manual_seed(seed)

    def draw(length):
        return torch.randint(8, VOCABULARY, (length,), generator=generator).tolist()

    return [[completed(prompt, draw(n)) for n in shape[1:]] for shape in shapes for prompt in [draw(shape[0])]]
