"""Small random modules that write in place, take views and mix types, and a comparison of each with eager PyTorch."""

import contextlib
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

N = 8
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}

# Each line is a statement on {a} and {b}, which are earlier [N, N] values. It may define the next value, {c}.
PRODUCTS = (
    "{c} = self.linear({a})",
    "{c} = self.linear({a}.reshape(2, N // 2, N)).reshape(N, N)",
    "{c} = self.tied({a}).relu()",
    "{c} = functional.gelu(self.linear({a})) + {b}",
    "{c} = {a} @ self.memory.t() / 4",
    "{c} = {a} @ self.window / 4",
    "{c} = {a} @ {b} / 8",
    "{c} = ({a} @ self.linear.weight).unsqueeze_(0).squeeze_(0)",
    "{c} = ({a} @ self.linear.weight).t_()",
    "{c} = ({a} @ self.linear.weight).t().contiguous()",
    "{c} = self.norm(({a} + {b}).to(self.norm.weight.dtype))",
    "{c} = {a}.softmax(-1)",
    "{c} = attend({a}, {b}, self.far)",
    "{c} = attend({a}, {b}, self.hidden)",
    "{c} = attend_by_hand({a}, {b}, self.hidden)",
)
VIEWS = (
    "{c} = {a}.t()",
    "{c} = {a}.view(N, N)",
    "{c} = {a}.detach()",
    "{c} = {a}.contiguous()",
    "{c} = {a}.clone()",
    "{c} = self.dropout({a})",
    "{c} = self.memory",
)
WRITES = (
    "{a}.mul_(0.5)",
    "{a}.relu_()",
    "{a}.add_({b}.tanh())",
    "{a}[2].fill_(0.25)",
    "{a}.t()[1:3].neg_()",
    "{a}.masked_fill_({b}.new_ones(N, N).tril() == 0, 0.5)",
    "self.memory.index_copy_(0, slot, {a}[:1].tanh().to(self.memory.dtype))",
    "self.flat[:N].add_(0.5)",
    "self.linear.weight.data.mul_(0.75)",
)
OTHERS = (
    "{c} = ({a}.float() * 1e5 / 2e5).to({a}.dtype) + {b}",
    "{c} = ({a} * 0.5).float().to({a}.dtype)",
    "torch._dynamo.graph_break()",
)
CHANGES = (
    "pass",
    "model.linear.weight.mul_(-1)",
    "model.linear.weight.data[3, 5] = noise[0] * 8",
    "model.linear.weight.data = noise[: N * N].view(N, N).clone()",
    "model.memory.data.copy_(noise[: N * N].view(N, N))",
    "model.flat.add_(noise[: 2 * N * N])",
    "nn.utils.vector_to_parameters(kept.add_(noise), model.parameters())",
    "model.linear.weight.data = kept.mul_(-1)[: N * N].view(N, N)",
    "model.linear.weight = nn.Parameter(torch._neg_view(noise[: N * N].view(N, N).clone()))",
)


def attend(a, b, mask):
    q, k = (one.reshape(1, 1, N, N) for one in (a, b.to(a.dtype)))
    return functional.scaled_dot_product_attention(q, k, k, mask).reshape(N, N)


def attend_by_hand(a, b, hidden):
    q, k = (one.reshape(1, 1, N, N) for one in (a, b.to(a.dtype)))
    scores = ((q @ k.mT).float() / N**0.5).masked_fill(hidden, -1e9)
    return (scores.softmax(-1).to(k.dtype) @ k).reshape(N, N)


class Base(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.linear, self.tied, self.norm = (
            kind.to(dtype) for kind in (*map(nn.Linear, (N, N), (N, N)), nn.LayerNorm(N))
        )
        self.tied.weight, self.dropout = self.linear.weight, nn.Dropout().eval()
        self.memory, self.flat = nn.Buffer(torch.randn(N, N).to(dtype)), nn.Buffer(torch.randn(2 * N * N).to(dtype))
        self.window = nn.Buffer(self.flat[: N * N].view(N, N))
        self.far, self.hidden = nn.Buffer(4000 + 0.7 * torch.rand(N, N)), nn.Buffer(torch.rand(N, N) < 0.3)
        self.hidden[0] = True


@dataclass
class Case:
    source: str
    dtype: torch.dtype
    autocast: torch.dtype | None
    mode: type
    changes: list[str]
    seed: int


def random_case(seed, narrow_types):
    rng = random.Random(seed)
    kinds = [PRODUCTS, *rng.choices((PRODUCTS, VIEWS, WRITES, OTHERS), (4, 2, 3, 1), k=rng.randint(1, 6))]
    rng.shuffle(kinds)
    names, lines = ["x", "y"], ["def forward(self, x, y, slot):"]
    for kind in kinds:
        line, new = rng.choice(kind), f"v{len(names)}"
        lines.append(line.format(a=rng.choice(names[-3:]), b=rng.choice(names), c=new))
        if "{c}" in line:
            names.append(new)
    lines.append(f"return {', '.join(dict.fromkeys([*names[2:], rng.choice(names)]))},")
    narrow, how = rng.choice(narrow_types), rng.choice(("not", "not", "stored", "autocast"))
    return Case(
        "\n    ".join(lines),
        narrow if how == "stored" else torch.float32,
        narrow if how == "autocast" else None,
        rng.choice((torch.no_grad, torch.inference_mode)),
        ["pass", *rng.choices(CHANGES, k=3)],
        seed,
    )


def sharing(tensors):
    """For each tensor, the first that lies in the same storage."""
    storages = [one.untyped_storage()._cdata for one in tensors]
    return [storages.index(one) for one in storages]


def differences(case, compile_model):
    """The kinds of difference from eager PyTorch over several calls. None if eager cannot run the case."""
    scope = dict(globals())
    exec(case.source, scope)
    kind = type("Random", (Base,), {"forward": scope["forward"]})
    try:
        expected = _run(case, kind, lambda model: model)
    except RuntimeError:
        return None
    try:
        found = _run(case, kind, compile_model)
    except Exception as error:  # noqa: BLE001
        return {f"error: {str(error)[:200]}"}
    tolerance = _TOLERANCES[case.autocast or case.dtype]
    return {name for pair in zip(found, expected, strict=True) for name in _compare(*pair, tolerance)}


def _run(case, kind, compile_model):
    """For each call, what is seen of its results, its inputs and the model's state."""
    torch.manual_seed(case.seed)
    seen = []
    with case.mode():
        model, kept = kind(case.dtype), torch.randn(4 * N * N).to(case.dtype) / 4
        call = compile_model(model)
        for step, change in enumerate(case.changes):
            noise = torch.randn(4 * N * N).to(case.dtype) / 4
            exec(change, globals() | {"model": model, "noise": noise, "kept": kept})
            x, y = (torch.randn(N, N).to(case.dtype) for _ in range(2))
            y = x.view(N, N) if (case.seed + step) % 7 == 0 else y
            # Eager's cache of cast weights would not see a write within the call.
            with (
                torch.autocast("cpu", case.autocast, cache_enabled=False) if case.autocast else contextlib.nullcontext()
            ):
                results = call(x, y, torch.tensor([step]))
            state = [x, y, *model.parameters(), *model.buffers()]
            seen.append(
                ([_describe(one) for one in results], [_describe(one) for one in state], sharing([*results, *state]))
            )
    return seen


def _describe(tensor):
    return tensor.to(torch.float64, copy=True), tensor.dtype, tensor.stride(), tensor._is_view()


def _compare(found, expected, tolerance):
    for name, ours, theirs in zip(("values", "state"), found, expected, strict=False):
        for (values, dtype, strides, is_view), (right, right_dtype, right_strides, may_be_view) in zip(
            ours, theirs, strict=True
        ):
            if not (values - right).abs().max() <= tolerance * max(1, right.abs().max()):
                yield name
            if dtype != right_dtype:
                yield "dtype"
            if strides != right_strides:
                yield "strides"
            if is_view and not may_be_view:
                yield "view"
    if found[2] != expected[2]:
        yield "sharing"
