"""Hugging Face models with random weights, and tokenizers, built without a download."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

CHAT_TEMPLATE = (
    "<s>{% for message in messages %}[{{ message.role }}]{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
ARCHITECTURES = {
    "llama": {**_SIZES, "num_key_value_heads": 1},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "mistral": {**_SIZES, "num_key_value_heads": 1, "sliding_window": 5},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2},
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2},
}


def create_tokenizer(extra_merges=(), is_uncased=False, chat_template=CHAT_TEMPLATE):
    """As in most real tokenizers, a space merges with the next letter, and not with a digit."""
    merges = [*((" ", letter) for letter in string.ascii_letters), ("a", "b"), *extra_merges]
    tokens = ["<s>", "</s>", *string.printable, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    if is_uncased:
        tokenizer.normalizer = normalizers.Lowercase()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def create_model(architecture, vocab_size, seed=0, **options):
    """Large initial weights make the greedy tokens depend on the whole context."""
    options = {"initializer_range": 0.5, "tie_word_embeddings": False} | ARCHITECTURES[architecture] | options
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=vocab_size, bos_token_id=0, eos_token_id=1, **options
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_model(directory, tokenizer=None, architecture="llama", **options):
    """Returns the model's `hf:` reference."""
    tokenizer = tokenizer or create_tokenizer()
    tokenizer.save_pretrained(directory)
    create_model(architecture, len(tokenizer), **options).save_pretrained(directory)
    return f"hf:{directory}"
