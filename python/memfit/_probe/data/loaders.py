"""Takes the place of a map-style loader's workers, and decides what each of its batches is made of."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    MapDataPipe,
    dataloader,
    default_collate,
)

from .. import events
from ..core import channel
from ..outline import Outline
from ..trial import seeds
from ..trial.passes import length
from . import survey, worst
from .feed import Feed
from .reader import Reader

# How much is really read, in the units of `follow.bounds`: in a short trial, in a whole one, and there
# also a first pass, whose values may decide sizes in the job's loop.
_READING_IF_SHORT = 30_000
_READING = 120_000
_FIRST_PASS = 500_000
_EPOCHS_ASSUMED = 100
# The order of a longer pass is not looked through, and a whole trial does not reach its end.
_MOST_INDICES = 4_000_000
_BATCHES_IN_REACH = 100_000
_BATCHES_BETWEEN_CHECKS = 256
_MOST_FEEDS = 8
# A single sample is the size that scripts get wrong, with `squeeze()`.
_TINY = 2


class Loaders(events.Listener):
    def __init__(self, follow: dict[str, Any], charge: Callable[[float], None]) -> None:
        self.is_whole, self.effort, self.charge = follow["whole"], follow["effort"], charge
        self.trims: bool = follow["without_outliers"]
        # The largest sample of a data set, while it is in one of the last two batches.
        self.in_flight: list[dict[str, Any] | None] = [None, None]
        self._surveyor = survey.Surveyor(self.effort)
        self._feeds: dict[int, tuple[Callable[[], Any], Feed | None]] = {}
        self._counts: dict[object, tuple[int, int, bool, bool, int]] = {}

    def serves(self, dataset: object) -> bool:
        owner, feed = self._feeds.get(id(dataset), (type(None), None))
        return feed is not None and owner() is dataset

    def note_delivered(self, dataset: object, batch: Outline) -> None:
        feed = self._feeds[id(dataset)][1]
        if feed is not None and feed.is_delivered_as_made is None:
            feed.is_delivered_as_made = _fields(batch) == feed.fields

    def tiny_batch(self, loader: DataLoader[Any]) -> Any:
        """None for a loader that does more to its batches, such as moving them to the card."""
        reader = Reader(loader, length(loader.dataset) or 0)
        before = self._feeds[id(loader.dataset)][1]
        if before is None or not before.is_delivered_as_made or self.feed(reader, loader) is not before:
            return None
        with seeds.kept():
            return reader.batch(list(range(min(_TINY, reader.count, loader.batch_size or 1))))

    def make_iterator(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        count = length(loader.dataset)
        if (
            isinstance(loader.dataset, (IterableDataset, MapDataPipe))
            or loader.batch_sampler is None
            or not count
        ):
            return None
        channel.send_once("shortcut", what="stand-ins")
        reader = Reader(loader, count)
        reader.start_worker()
        if self.feed(reader, loader) is None:
            return None
        fields, own = vars(loader), {"num_workers": 0, "timeout": 0, "pin_memory": False}
        before = {name: fields[name] for name in own}
        fields.update(own)
        try:
            iterator = dataloader._SingleProcessDataLoaderIter(loader)
        finally:
            fields.update(before)
        iterator._dataset_fetcher = _Fetcher(self, reader, loader)
        return iterator

    def feed(self, reader: Reader, loader: DataLoader[Any], may_be_stale: bool = True) -> Feed | None:
        """None for a data set that cannot be measured, or that lives on the card."""
        key = id(reader.dataset)
        owner, feed = self._feeds.get(key, (type(None), None))
        with seeds.kept():
            try:
                is_known = owner() is reader.dataset and (feed is None or feed.count == reader.count)
                if is_known and (feed is None or not (may_be_stale and feed.has_changed(reader))):
                    return feed
                first = survey.look(reader)
            except Exception:  # Its keys are no numbers, or the job is about to meet the same error.
                first = None
            self._retire(key)
            feed = None
            if first is not None and not first.is_on_card:
                is_stacked = loader.collate_fn is default_collate and (loader.batch_size or 0) > 1
                found = None if is_stacked and first.is_all_tensors else self._surveyor.survey(reader, first)
                feed = Feed(reader, first, found, self.trims)
        self._feeds[key] = (_reference(reader.dataset, keeps=feed is not None), feed)
        if len(self._feeds) > _MOST_FEEDS:
            self._retire(next(iter(self._feeds)))
        return feed

    def _retire(self, key: int) -> None:
        _, feed = self._feeds.pop(key, (None, None))
        if feed is not None and feed.samples_read:
            # A data set that is made again for each epoch counts once.
            is_partial = feed.samples_seen < feed.count and (feed.stood_in or feed.is_shuffled)
            draws = len(feed.measured) if feed.look.is_random else 0
            self._counts[feed.count, repr(feed.look.sizes)] = (
                feed.samples_seen,
                feed.count,
                is_partial,
                feed.is_uniform,
                draws,
            )

    def sum_up(self, saw_whole_run: bool, values_matter: bool) -> tuple[int, int] | None:
        """The samples that were seen, and all that there are. Says what the others could change."""
        for key in list(self._feeds):
            self._retire(key)
        counts = list(self._counts.values())
        if not counts:
            return None
        seen, total = sum(count[0] for count in counts), sum(count[1] for count in counts)
        partial = [count for count in counts if count[2] or (count[0] < count[1] and not saw_whole_run)]
        if any(values_matter or not count[3] for count in partial):
            channel.caveat("data-unseen", seen=f"{seen:,}", total=f"{total:,}")
        elif partial:
            channel.caveat("data-sampled", seen=f"{seen:,}", total=f"{total:,}")
        if draws := sum(count[4] for count in counts):
            channel.caveat("random-sizes", draws=f"{draws:,}")
        return seen, total


def _fields(batch: Outline) -> int:
    return hash(tuple(batch.traits.items()))


def _reference(dataset: Any, keeps: bool) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # A list. One of tensors on the card must be free to go.
        return (lambda: dataset) if keeps else type(None)


class _Fetcher:
    def __init__(self, loaders: Loaders, reader: Reader, loader: DataLoader[Any]) -> None:
        self._loaders, self._reader = loaders, reader
        # The loader may keep its iterator.
        self._loader = weakref.proxy(loader) if loader.persistent_workers else loader
        self._batches = length(loader) or -(-reader.count // (loader.batch_size or 1))
        self._fetched = 0

    def fetch(self, indices: Any) -> Any:
        loaders, position = self._loaders, self._fetched % self._batches
        # A loader may go from one epoch to the next with the same iterator.
        may_be_stale = self._fetched > 0 and position % _BATCHES_BETWEEN_CHECKS == 0
        self._fetched += 1
        feed = loaders.feed(self._reader, self._loader, True) if may_be_stale else self._feed()
        indices = _plain(indices, self._reader.count) or indices
        if feed is None or type(indices) is not list or type(indices[0]) is not int:
            loaders.charge(len(indices) * (feed.look.cost if feed else 1))
            return self._reader.batch(indices)
        loaders.charge(len(indices) / 20)
        indices = feed.without_outliers(indices)
        chosen = self._worst_in_place_of(feed, indices, position) if feed.columns else None
        loaders.in_flight = [loaders.in_flight[1], feed.largest_among(chosen or indices)]
        batch = self._usual(feed, indices) if chosen is None else self._worst(feed, chosen)
        feed.fields = feed.fields or _fields(Outline(batch))
        return batch

    def _feed(self) -> Feed | None:
        if self._fetched == 1 or not self._loaders.serves(self._reader.dataset):
            return self._loaders.feed(self._reader, self._loader, False)
        return self._loaders._feeds[id(self._reader.dataset)][1]

    def _usual(self, feed: Feed, indices: list[int]) -> Any:
        effort, is_whole = self._loaders.effort, self._loaders.is_whole
        is_first_pass = feed.samples_read < feed.count and feed.count * feed.look.cost < _FIRST_PASS * effort
        may_read = feed.work < (_READING if is_whole else _READING_IF_SHORT) * effort or (
            is_whole and is_first_pass
        )
        profile = feed.profile(indices)
        if not may_read:
            batch = feed.stand_in(len(indices), profile)
            if batch is not None:
                feed.stood_in = True
                return batch
            self._loaders.charge(len(indices) * feed.look.cost)
        feed.note_read(indices)
        return feed.keep(self._reader.batch(indices), len(indices), profile, always=False)

    def _worst(self, feed: Feed, draws: list[int]) -> Any:
        profile = worst.profile(feed.columns, draws)
        batch = feed.stand_in(len(draws), profile, is_exact=True)
        if batch is not None:
            return batch
        feed.note_read(draws)
        batch = self._reader.batch_of_draws(draws) if feed.look.is_random else self._reader.batch(draws)
        return feed.keep(batch, len(draws), profile, always=True)

    def _worst_in_place_of(self, feed: Feed, indices: list[int], position: int) -> list[int] | None:
        """Early, again once the optimizer has its state, and at the end, when most has piled up."""
        is_due = (position > 1 and position & (position - 1) == 0) or position == max(self._batches - 2, 0)
        if not is_due:
            return None
        key = (self._loader.batch_size or 0, self._batches)
        if key not in feed.worst:
            feed.worst[key] = self._find_worst(feed)
        candidates = feed.worst[key]
        if self._loader.batch_size and self._loaders.is_whole:
            candidates = [batch for batch in candidates if len(batch) == len(indices)]
        return candidates[self._fetched // 2 % len(candidates)] if candidates else None

    def _find_worst(self, feed: Feed) -> list[worst.Batch]:
        sampler = self._loader.batch_sampler
        with seeds.kept():
            order, again = (self._order(sampler, seed) for seed in (1, 2))
        inner = getattr(sampler, "sampler", sampler)
        feed.is_shuffled = order != again or getattr(inner, "shuffle", False) is True
        order, again = (list(map(feed.without_outliers, batches)) for batches in (order, again))
        lengths = {len(batch) for batch in order[:-1] or order}
        if (feed.is_shuffled or feed.look.is_random) and len(lengths) == 1:
            # Other ranks have the rest of the samples, and a subset's sampler never draws it.
            drawn = set(itertools.chain(*order, *again))
            is_subset = type(inner).__name__ == "SubsetRandomSampler" and isinstance(sampler, BatchSampler)
            pool = [draw for draw in feed.measured if not is_subset or draw % feed.count in drawn]
            pool = feed.without_outliers(pool)
            batches = self._batches * _EPOCHS_ASSUMED
            return [worst.of_shuffling(feed.columns, pool, min(lengths), batches)] if pool else []
        # A whole trial comes to each batch of a fixed order by itself.
        is_reached = self._loaders.is_whole and self._batches <= _BATCHES_IN_REACH * self._loaders.effort
        return [] if is_reached and not feed.is_shuffled else worst.of_order(feed.columns, order + again)

    def _order(self, sampler: Any, seed: int) -> list[worst.Batch]:
        seeds.seed(seed)
        if isinstance(sampler, Iterator):
            # Looking would use it up.
            return []
        most = min(self._batches, _MOST_INDICES // (self._loader.batch_size or 1) + 1)
        return [_plain(batch, self._reader.count) for batch in itertools.islice(sampler, most)]


def _plain(indices: Any, count: int) -> list[int]:
    """Empty unless they are all places in the data set."""
    try:
        numbers = list(map(operator.index, indices))
    except TypeError:
        return []
    return numbers if numbers and min(numbers) >= 0 and max(numbers) < count else []
