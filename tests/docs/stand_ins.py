"""Small models that stand in for the published ones that the manual names."""

from pathlib import Path

import tokenizers
import transformers

from tests.pytorch.test_loading_checkpoints import DECODER, checkpoint
from tests.support.onnx_models import node, saved, value, weight

_WORDS = ["?", "Any", "batch", "size", "and", "any", "sequence", "length", "A", "matrix", "product", "is"]


def save_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: place for place, word in enumerate(_WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_input_names=names)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)


def save_checkpoint(folder):
    """A Llama of one layer, in GPTQ's format with act-order."""
    checkpoint(folder, "llama", DECODER | {"num_hidden_layers": 1}, act_order=True)
    save_tokenizer(folder)


def save_onnx(path):
    """A linear layer with the symbolic sizes of an encoder."""
    (folder := Path(path).parent).mkdir(exist_ok=True)
    inputs = [value("x", ["batch_size", "sequence_length", 64])]
    return saved(folder, [node("MatMul", ["x", "w"], ["y"])], inputs, [weight("w", 64, 64)]).rename(path)
