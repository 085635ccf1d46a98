"""Checks of `predict`, the padding collate and the sampler. tests/test_api.py runs them on the CPU."""

import dataclasses
import pickle
import random
from collections import namedtuple

import memfit
import numpy
import pytest
import torch
from memfit import PadCollate, TokenBudgetSampler, predict, predict_batches
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

X, Y = torch.randn(11, 4), torch.arange(11)
LOADER = DataLoader(TensorDataset(X, Y), batch_size=4)
SEQUENCES = [torch.arange(1, length + 1) for length in (3, 9, 1, 7, 7, 2, 12, 5)]
Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Output:
    scores: torch.Tensor
    extra: object = None


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.frozen = nn.Linear(4, 2), nn.Dropout(), nn.BatchNorm1d(2).eval()
        self.resets = 0

    def reset(self):
        self.resets += 1

    def forward(self, x):
        assert not self.training and not torch.is_grad_enabled()
        return self.dropout(self.linear(x))


def at_most(limit, function, sizes=None):
    def model(x):
        (sizes if sizes is not None else []).append(len(x))
        if len(x) > limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return function(x)

    return model


def test_modes_reset_order_and_progress(capsys):
    model = Stateful()
    outputs, targets = predict(model, LOADER)
    torch.testing.assert_close(outputs, model.linear(X))
    assert torch.equal(targets, Y) and not outputs.requires_grad and model.resets == 1
    assert model.training and not model.frozen.training
    assert "11/11 samples" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="shapes"):
        predict(model, [torch.ones(2, 3)], progress=False)
    assert model.training and not capsys.readouterr().err


def test_streaming_leaves_the_callers_modes_between_batches():
    model, seen = Stateful(), []
    for result in predict_batches(model, LOADER):
        assert model.training and torch.is_grad_enabled() and len(result.outputs) == len(result.targets)
        seen += result.indices.tolist()
    assert seen == list(range(11))
    view = next(predict_batches(lambda x: x.repeat(1, 1000)[:, :1], LOADER)).outputs
    assert view.untyped_storage().nbytes() == 4 * 4


@pytest.mark.parametrize("limit", [100, 3, 1])
def test_nested_outputs(limit):
    def outputs(x):
        texts = [f"{row[0]:.3f}" for row in x]
        return {
            "pair": Pair(x, [x + 1, x + 2, x + 3, x + 4]),
            "data": Output(x),
            "texts": texts,
            "mean": x.mean(),
        }

    result = predict(at_most(limit, outputs), LOADER).outputs
    assert torch.equal(result["pair"].first, X) and torch.equal(result["pair"].second[3], X + 4)
    assert torch.equal(result["data"].scores, X) and result["data"].extra is None
    assert result["texts"] == outputs(X)["texts"]
    torch.testing.assert_close(result["mean"].mean(), X.mean())


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (X, {}),
        (X.numpy(), {"batch_size": 3}),
        ({"x": X, "labels": Y}, {"batch_size": 2}),
        (TensorDataset(X, Y), {}),
        (list(zip(X, Y)), {"batch_size": 2}),
        (list(X.split(2)), {}),
        ([({"x": x}, y) for x, y in zip(X.split(2), Y.split(2))], {}),
        ([{"x": X, "answer": Y}], {"target_key": "answer"}),
        ([(Y, X)], {"target_key": 0}),
    ],
)
def test_kinds_of_data(data, options):
    outputs, targets = predict(lambda x: x * 2, data, **options)
    assert torch.equal(outputs, X * 2) and (targets is None or torch.equal(targets, Y))


def test_lists_of_images_and_texts():
    images = [torch.ones(3, side, side) for side in range(1, 8)]
    batches = [
        (images[at : at + 3], [{"box": torch.ones(3, 4)} for _ in images[at : at + 3]]) for at in (0, 3, 6)
    ]
    outputs, targets = predict(at_most(2, lambda batch: [{"sum": it.sum()} for it in batch]), batches)
    assert [it["sum"] for it in outputs] == [it.sum() for it in images] and len(targets) == 7
    lengths = predict(
        at_most(2, lambda texts: torch.tensor([len(it) for it in texts])), ["a", "bb", "ccc"], batch_size=3
    )
    assert lengths.outputs.tolist() == [1, 2, 3]


def test_splitting_remembers_the_size():
    sizes = []
    assert torch.equal(predict(at_most(2, torch.neg, sizes), LOADER).outputs, -X)
    assert sizes == [4, 2, 2, 2, 2, 2, 1]


def test_empty_data_and_clear_errors():
    for empty in ([], X[:0], DataLoader(TensorDataset(X[:0])), iter(())):
        outputs, targets = predict(Stateful(), empty)
        assert len(outputs) == 0 and targets is None
    for device in ("gpu", "cuda:99", "cuda:x", 99):
        with pytest.raises(ValueError, match="this machine has cpu"):
            predict_batches(Stateful(), LOADER, device=device)
    with pytest.raises(memfit.DoesNotFitError, match="sample 0"):
        predict(at_most(0, torch.neg), LOADER)
    with pytest.raises(ValueError, match=r"outputs\[1\] has shape \(7,\).*forward="):
        predict(lambda x: (x, torch.ones(7)), LOADER)
    with pytest.raises(ValueError, match="makes its own batches"):
        predict(Stateful(), LOADER, batch_size=2)


@pytest.mark.parametrize("batch_first", [True, False])
def test_length_grouping_restores_the_order(batch_first):
    def model(values, mask):
        return (values * mask).sum(1 if batch_first else 0), values

    samples = [(sequence, index) for index, sequence in enumerate(SEQUENCES)]
    collate = PadCollate(pad_value=-1, mask=True, batch_first=batch_first)
    sampler = TokenBudgetSampler(map(len, SEQUENCES), 16, seed=3)
    for result in (
        predict(model, samples, max_tokens=10, collate_fn=collate),
        predict(model, DataLoader(samples, batch_sampler=sampler, collate_fn=collate)),
    ):
        sums, rows = result.outputs
        assert sums.tolist() == [int(it.sum()) for it in SEQUENCES]
        assert result.targets.tolist() == result.indices.tolist() == list(range(8))
        assert all(torch.equal(row[: len(it)], it) for row, it in zip(rows, SEQUENCES))


def test_padding():
    short, long = torch.ones(1, requires_grad=True) * 1, torch.tensor([2.0, 3.0])
    values, mask = pickle.loads(pickle.dumps(PadCollate(side="left", pad_value=9, mask=True)))([short, long])
    assert values.tolist() == [[9, 1], [2, 3]] and mask.tolist() == [[False, True], [True, True]]
    assert not values.requires_grad
    assert PadCollate(batch_first=False, multiple_of=3)([[], [1, 2]]).tolist() == [[0, 1], [0, 2], [0, 0]]
    assert PadCollate()([numpy.ones((1, 5)), numpy.ones((2, 5))]).shape == (2, 2, 5)
    samples = [{"input_ids": [5] * n, "labels": [1] * n, "id": f"#{n}", "weight": n} for n in (1, 2)]
    batch = PadCollate(pad_value=7, mask=True)(samples)
    assert {key: getattr(value, "tolist", lambda value=value: value)() for key, value in batch.items()} == {
        "input_ids": [[5, 7], [5, 5]],
        "labels": [[1, -100], [1, 1]],
        "id": ["#1", "#2"],
        "weight": [1, 2],
        "attention_mask": [[True, False], [True, True]],
    }
    with pytest.raises(ValueError, match="first dimension"):
        PadCollate()([torch.ones(1, 2), torch.ones(1, 3)])


def test_the_sampler_shuffles_and_shards():
    lengths = [random.Random(index).randint(1, 50) for index in range(301)]
    shards = [TokenBudgetSampler(lengths, 200, seed=1, rank=rank, world_size=3) for rank in range(3)]
    assert len({len(list(shard)) for shard in shards} | {len(shards[0])}) == 1
    assert sorted(index for shard in shards for batch in shard for index in batch) == list(range(301))
    first = list(shards[0])
    assert first == list(shards[0]) != list(TokenBudgetSampler(lengths, 200, seed=2, rank=0, world_size=3))
    shards[0].set_epoch(1)
    assert list(shards[0]) != first
    assert list(TokenBudgetSampler([], 10)) == []
    with pytest.raises(ValueError, match="sample 1 has length 11"):
        TokenBudgetSampler([1, 11], 10)


def test_a_pretrained_model_matches_a_plain_loop():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSequenceClassification.from_pretrained(name),
    )
    texts = [
        "Wonderful.",
        "A dull, slow and badly acted film that I wanted to leave.",
        "I loved it",
        "Awful!",
        "Not bad at all, really.",
    ]
    with torch.no_grad():
        expected = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])
    samples = [{**tokenizer(text), "label": label} for text, label in zip(texts, (1, 0, 1, 0, 1))]
    outputs, labels = predict(model.train(), samples, max_tokens=20, collate_fn=PadCollate())
    torch.testing.assert_close(outputs.logits, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(outputs.logits.argmax(1), labels)
    padded = tokenizer(texts, padding=True, return_tensors="pt")
    for data, options in ((padded, {"batch_size": 2}), ([padded], {})):
        torch.testing.assert_close(
            predict(model, data, **options).outputs["logits"], expected, atol=1e-4, rtol=1e-4
        )
