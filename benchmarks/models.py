"""Models with random weights, which take as long as trained ones and need no download."""

from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_LLAMA = {"model_type": "llama", "max_position_embeddings": 8192, "num_key_value_heads": 8}
SHAPES = {
    "gpt2": {"model_type": "gpt2"},
    "Llama-3-8B": {**_LLAMA, "vocab_size": 128256, "intermediate_size": 14336},
    "SmolLM2-360M": {
        **_LLAMA,
        **{"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32},
        **{"num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152},
        "tie_word_embeddings": True,
    },
    "granite-4.0-350m": {
        **_LLAMA,
        **{"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 28},
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 100352},
        "tie_word_embeddings": True,
    },
    "granite-4.0-350m, its own code": {
        **{"model_type": "granitemoehybrid", "layer_types": ["attention"] * 28},
        **{"hidden_size": 1024, "shared_intermediate_size": 2048, "num_hidden_layers": 28},
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 100352},
        **{"num_local_experts": 0, "position_embedding_type": "rope", "tie_word_embeddings": True},
    },
    "SmolLM2-135M, 8 layers": {
        **_LLAMA,
        **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8},
        **{"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152},
    },
    "narrow": {
        **_LLAMA,
        **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2},
        **{"num_attention_heads": 8, "vocab_size": 10},
    },
    "tiny": {**_LLAMA, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2},
}
PREFIX, PROMPT = "2 3 4", "5 6"


def random_model(shape: str, device: str) -> tuple[Any, Any]:
    """A model that never ends a text, and a tokenizer that reads "5 6" as the tokens 5 and 6."""
    config = AutoConfig.for_model(**SHAPES[shape], bos_token_id=1, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    words = Tokenizer(WordLevel({str(token): token for token in range(10)}, "0"))
    words.pre_tokenizer = WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="1", pad_token="0")
    tokenizer.padding_side = "left"
    tokenizer.chat_template = "{% for message in messages %}8 {{ message.content }} 9 {% endfor %}8"
    return model, tokenizer


def random_chats(model: Any, tokenizer: Any, rows: int, system: int, each: int) -> tuple[Any, Any]:
    """Chats with one system message, an earlier turn and a question, and the stock loop's inputs.
    `system` and `each` count the messages' tokens, and every other question has one fewer."""

    def message(role: str, count: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(map(str, torch.randint(2, 8, (count,)).tolist()))}

    rule, roles = message("system", system), ("user", "assistant")
    chats = [
        [rule, *(message(role, each) for role in roles), message("user", each - row % 2)]
        for row in range(rows)
    ]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    return chats, {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}


def unsteered(model: Any, **options: Any) -> Any:
    """The stock loop without cuDNN, whose plan for each new length would make it a straw man."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return model.generate(**options)
