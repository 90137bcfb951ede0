"""Small transformers with random weights, their ONNX files, and what the backend made of a model."""

import inspect
import warnings

import pytest
import torch
import transformers
from torch.testing import assert_close

import tunefarm
from tunefarm.formats.graphs.sites import network_of
from tunefarm.pytorch.graph.capture import Capture
from tunefarm.pytorch.graph.constant_folding import KnownValues
from tunefarm.pytorch.graph.sizes import Symbols
from tunefarm.pytorch.planning.fixed import sites_of

# PyTorch 2.6 cannot trace the decorators of transformers 5, nor its failure to find this function.
_OLD_DYNAMO = not hasattr(torch.compiler, "is_exporting")
if _OLD_DYNAMO:
    torch.compiler.is_exporting = lambda: False

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}


def hits():
    """Those of the last graph that has any arithmetic."""
    report = [one for one in tunefarm.backend_reports() if one.flops][-1]
    return {use.workload: use.count for use in report.kernels if use.status == "hit"}


def reasons():
    return " ".join(one.reason for report in tunefarm.backend_reports() for one in report.left_out)


def assert_same(ours, theirs):
    assert_close(ours, theirs, atol=2e-5, rtol=1e-4, check_stride=True)


class Outputs(torch.nn.Module):
    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=False)))
        return result.logits if hasattr(self.model, "lm_head") else result.last_hidden_state


def small(kind, attention="sdpa", batch=2, length=12):
    """The model and its inputs. BERT's last sequence is padded."""
    torch.manual_seed(0)
    common, ids = {"attn_implementation": attention}, torch.randint(0, 100, (batch, length))
    if kind == "bert":
        model = transformers.BertModel(
            transformers.BertConfig(**_SIZES, vocab_size=100, **common), add_pooling_layer=False
        )
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs["attention_mask"][-1, length // 2 :] = 0
    elif kind == "gpt2":
        tokens = {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, **tokens, **common)
        )
        # The head follows a graph break from which PyTorch 2.6 does not resume.
        model, inputs = model.transformer if _OLD_DYNAMO else model, {"input_ids": ids}
    elif kind == "llama":
        config = transformers.LlamaConfig(**_SIZES, vocab_size=100, use_cache=False, **common)
        model, inputs = transformers.LlamaModel(config), {"input_ids": ids}
    else:
        config = transformers.ViTConfig(**_SIZES, image_size=32, patch_size=8, **common)
        model, inputs = (
            transformers.ViTModel(config, add_pooling_layer=False),
            {"pixel_values": torch.randn(batch, 3, 32, 32)},
        )
    for parameter in model.parameters():  # A new model's biases are 0, which would hide a missing one.
        parameter.data += 0.05 * torch.randn_like(parameter)
    for module in model.modules() if _OLD_DYNAMO else ():
        module.forward = inspect.unwrap(type(module).forward).__get__(module)
    return Outputs(model, *inputs).eval(), tuple(inputs.values())


def small_decoder(attention="sdpa", layers=2):
    """A Llama with grouped heads and tied output weights."""
    torch.manual_seed(0)
    sizes = _SIZES | {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": layers,
        "vocab_size": 100,
    }
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, attn_implementation=attention)
    model = transformers.LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def with_statistics(model):
    """In inference mode, with batch norms that change what they are given."""
    for norm in (one for one in model.modules() if isinstance(one, torch.nn.modules.batchnorm._BatchNorm)):
        for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
            tensor.data.uniform_(0.5, 1.0)
    return model.eval()


class _Bottleneck(torch.nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        middle = filters // 4
        layers = [*_normed(channels, middle, 1), torch.nn.ReLU(), *_normed(middle, middle, 3, stride), torch.nn.ReLU()]
        self.branch = torch.nn.Sequential(*layers, *_normed(middle, filters, 1))
        self.shortcut = torch.nn.Sequential(*(_normed(channels, filters, 1, stride) if channels != filters else ()))

    def forward(self, x):
        out = self.branch(x)
        out += self.shortcut(x)
        return out.relu_()


def _normed(channels, filters, taps, stride=1):
    return torch.nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False), torch.nn.BatchNorm2d(filters)


def small_resnet():
    torch.manual_seed(0)
    stem = [*_normed(3, 8, 7, 2), torch.nn.ReLU(inplace=True), torch.nn.MaxPool2d(3, 2, 1)]
    blocks = [_Bottleneck(8, 32, 1), _Bottleneck(32, 32, 1), _Bottleneck(32, 48, 2)]
    return with_statistics(torch.nn.Sequential(*stem, *blocks))


def to_onnx(model, inputs, path, dynamo=False, axes=None, **options):
    names = [f"input{number}" for number in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        options |= {"dynamic_axes": dict.fromkeys(names, axes)} if axes else {}
        torch.onnx.export(model, inputs, path, input_names=names, dynamo=dynamo, verbose=False, **options)
    return path


def traced(model, inputs):
    """What the backend finds in a model."""
    found = []

    def look(module, example_inputs):
        sizes = Symbols(module.graph).bind(())
        capture = Capture(module, example_inputs)
        found.append(network_of(*sites_of(capture, sizes, KnownValues(capture.module, sizes, {}))))
        return module.forward

    with torch.no_grad():
        torch.compiler.reset()
        torch.compile(model, backend=look, dynamic=False, fullgraph=not _OLD_DYNAMO)(*inputs)
    return max(found, key=lambda network: len(network.workloads))


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.compiler.reset()
    tunefarm.refresh()
    # In PyTorch 2.6, threads that call one dynamic model leave these settings changed for the whole process.
    with torch._dynamo.config.patch(assume_static_by_default=True, automatic_dynamic_shapes=True):
        yield
    torch.set_num_threads(threads)
