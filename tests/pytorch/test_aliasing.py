"""Results have eager's strides, and share memory only where eager's do."""

import pytest
import torch
from torch.nn import functional

from tests.support.models import assert_same, hits
from tests.support.random_modules import sharing


def written_through_a_view(a, b):
    product = a @ b
    product.view(-1).add_(1)
    return product


def with_its_own_row(a, b):
    product = a @ b
    row = product[1]
    product.mul_(2)
    return product, row


def input_returned(a, b):
    a.add_(a @ b)
    return a, a[0], b.t()


def dropout_is_its_input(a, b):
    functional.dropout(a, training=False).add_(1)
    return a @ b


def attended(a, b):
    q = a.view(1, 8, 2, 4).transpose(1, 2)
    return functional.scaled_dot_product_attention(q, q, q)


def filled_when_turned(a, b):
    return (a @ b).t().masked_fill_(a > 0, 0)


TAKEN = [
    lambda a, b: a @ b,
    lambda a, b: (a @ b).unsqueeze_(0),
    lambda a, b: (a @ b).t_(),
    lambda a, b: (a[None] @ b).squeeze_(0).relu_(),
    lambda a, b: (a @ b).t().contiguous(),
    lambda a, b: (a @ b).t().reshape(64),
    lambda a, b: (a.view(2, 4, 8) @ b).softmax(-1),
    lambda a, b: functional.layer_norm(a.view(2, 4, 8), [8], b[0], b[1]),
    lambda a, b: (p := a @ b, p, p.clone(), p.view(64), p.detach()),
    written_through_a_view,
    with_its_own_row,
    input_returned,
    dropout_is_its_input,
    attended,
]


@pytest.mark.parametrize("function", [*TAKEN, filled_when_turned])
def test_results_lie_in_memory_as_eagers_do(compiled, function):
    ours = [torch.randn(8, 8), torch.randn(8, 8)]
    theirs = [one.clone() for one in ours]
    for tensors, call in ((ours, compiled(function)), (theirs, function)):
        result = call(*tensors)
        tensors += result if isinstance(result, tuple) else [result]
    assert_same(ours, theirs)
    assert sharing(ours) == sharing(theirs)
    assert all(other._is_view() for one, other in zip(ours, theirs, strict=True) if one._is_view())
    assert hits() or function not in TAKEN


def test_a_result_is_its_callers_to_reshape_and_to_keep(compiled):
    fast, (a, b) = compiled(lambda a, b: a.view(2, 4, 8) @ b), torch.randn(2, 8, 8)
    first, second = fast(a, b), fast(b, a)
    assert_same(first.transpose_(0, 1).detach_(), (a.view(2, 4, 8) @ b).transpose(0, 1))
    assert_same(second.resize_(3, 4, 8)[:2], b.view(2, 4, 8) @ a)
