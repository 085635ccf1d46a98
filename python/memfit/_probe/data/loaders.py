"""Takes the place of a map-style loader's workers, and decides what each of its batches is made of."""

from __future__ import annotations

import itertools
import math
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
from ..core import channel, patches
from ..core.users_code import USER
from ..samples import counts, stretch
from ..tensors import tensors_within
from ..trial import loops, seeds
from ..trial.passes import length
from ..values import reads
from . import survey, worst
from .feed import Feed
from .reader import Reader

# How much is really read, in the units of the follower's bounds: in a short trial, in a whole one, and there
# if the job reads values that may size something.
_READING_IF_SHORT = 30_000
_READING = 120_000
_READING_FOR_VALUES = 1_000_000
# Once this share of the bound has gone into steps that ran, batches of new sizes come only if they are
# larger.
_SHARE_FOR_NEW_SIZES = 0.05
# Where samples are all alike, this much reading makes a batch, whose other samples are repeats.
_READING_FOR_A_BATCH = 10_000
_BYTES_PER_UNIT = 5_000
# These show whether the job reads values.
_FIRST_BATCHES = 4
_EPOCHS_ASSUMED = 100
# The order of a longer pass is not looked through, and a whole trial does not reach its end.
_MOST_INDICES = 4_000_000
_BATCHES_IN_REACH = 100_000
_MOST_FEEDS = 8


class Loaders(events.Listener):
    def __init__(self, follow: dict[str, Any], follower: Any) -> None:
        self.is_whole, self.effort, self.follower = follow["whole"], follow["effort"], follower
        self.trims: bool = follow["without_outliers"]
        self.models_read_values = False
        # The largest sample of a data set, while it is in one of the last two batches.
        self.in_flight: list[dict[str, Any] | None] = [None, None]
        self._surveyor = survey.Surveyor(self.effort)
        self._feeds: dict[int, tuple[Callable[[], Any], Feed | None]] = {}
        self._counts: dict[object, tuple[int, int, bool, bool, int]] = {}
        self._streamed = 0
        self._watches: list[Callable[[], None]] = []

    def serves(self, dataset: object) -> bool:
        owner, feed = self._feeds.get(id(dataset), (type(None), None))
        return feed is not None and owner() is dataset

    def largest_in_flight(self) -> dict[str, Any] | None:
        return self.in_flight[0] or self.in_flight[1]

    def watch_next_lines(self, feed: Feed | None) -> None:
        """For `tolist` and the like on a feed's first batches. An evaluation's results only score."""
        patches.undo(self._watches)
        events_before = self.follower.events

        def on_read(tensor: Any) -> None:
            may_size = self.follower.is_training or self.follower.events == events_before
            if feed is not None and may_size and reads.is_real(tensor) and reads.is_by_own_lines():
                feed.values_are_read |= reads.may_be_of_a_batch(tensor)

        if feed is not None and feed.batches_given <= _FIRST_BATCHES:
            self._watches = reads.watch_plain_reads(on_read)

    def note_streamed(self, batch: Any, samples: int) -> None:
        self._streamed += samples
        size = sum(
            tensor.numel() * tensor.element_size() for tensor in tensors_within(batch) if tensor.is_cpu
        )
        self.follower.charge(2 * samples + size / _BYTES_PER_UNIT, False)

    def make_iterator(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        count = stretch.present(loader.dataset) or length(loader.dataset)
        if (
            isinstance(loader.dataset, (IterableDataset, MapDataPipe))
            or loader.batch_sampler is None
            or not count
        ):
            return None
        channel.send_once("shortcut", what="stand-ins")
        self.watch_next_lines(None)
        reader = Reader(loader, count)
        reader.start_worker()
        if self.feed(reader, loader, is_new_pass=True) is None:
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

    def feed(self, reader: Reader, loader: DataLoader[Any], is_new_pass: bool) -> Feed | None:
        """None for a data set that cannot be measured, or that lives on the card."""
        key = id(reader.dataset)
        owner, feed = self._feeds.get(key, (type(None), None))
        is_known = owner() is reader.dataset and (feed is None or feed.count == reader.count)
        if is_known and (feed is None or not (feed.notice_change(reader) or is_new_pass)):
            return feed
        with seeds.kept():
            try:
                if is_known and feed is not None and not feed.has_other_sizes(reader):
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
                # One sample cannot show that they are alike.
                if found is not None and (found.columns or counts.fewest_present == 1):
                    counts.note_unequal_sizes()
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
                feed.is_uniform and not (feed.values_are_read or self.models_read_values),
                draws,
            )

    def sum_up(self, saw_whole_run: bool) -> tuple[int | None, int | None]:
        """The samples that were seen, and all that there are. Says what the others could change."""
        for key in list(self._feeds):
            self._retire(key)
        feeds = list(self._counts.values())
        seen, total = sum(it[0] for it in feeds), sum(it[1] for it in feeds)
        partial = [it for it in feeds if it[2] or (it[0] < it[1] and not saw_whole_run)]
        if any(not it[3] for it in partial):
            channel.caveat("data-unseen", seen=f"{seen:,}", total=f"{total:,}")
        if draws := sum(it[4] for it in feeds):
            channel.caveat("random-sizes", draws=f"{draws:,}")
        return seen + self._streamed or None, None if self._streamed else total or None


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
        self._fetched, self._reads = 0, reads.by_own_lines

    def fetch(self, indices: Any) -> Any:
        loaders, position = self._loaders, self._fetched % self._batches
        loaders.watch_next_lines(None)
        has_read = reads.by_own_lines > self._reads
        # A loader may go from one epoch to the next with the same iterator.
        feed = loaders.feed(self._reader, self._loader, is_new_pass=self._fetched > 0 and not position)
        self._fetched += 1
        indices = _plain(indices, self._reader) or indices
        if feed is None or type(indices) is not list or type(indices[0]) is not int:
            loaders.follower.charge(len(indices) * (feed.look.cost if feed else 1), False)
            return self._reader.collated(indices)
        feed.batches_given += 1
        feed.values_are_read |= has_read
        loaders.follower.charge(len(indices) / 200, False)
        indices = feed.without_outliers(indices)
        chosen = self._worst_in_place_of(feed, indices, position) if feed.columns else None
        loaders.in_flight = [loaders.in_flight[1], feed.largest_among(chosen or indices)]
        batch = self._usual(feed, indices) if chosen is None else self._worst(feed, chosen)
        self._reads = reads.by_own_lines
        reads.note_batch(list(tensors_within(batch)))
        loaders.watch_next_lines(feed)
        return batch

    def _usual(self, feed: Feed, indices: list[int]) -> Any:
        loaders = self._loaders
        reads_values = feed.values_are_read or loaders.models_read_values
        if reads_values or feed.batches_given <= _FIRST_BATCHES:
            is_within_reach = feed.count * feed.look.cost < _READING_FOR_VALUES * loaders.effort
            budget = _READING_FOR_VALUES if is_within_reach else _READING
            budget = budget if loaders.is_whole else _READING_IF_SHORT
        else:
            budget = 0 if feed.is_uniform or not loaders.is_whole else _READING
        if feed.columns and loaders.follower.share_run > _SHARE_FOR_NEW_SIZES * loaders.is_whole:
            budget = 0
        profile, may_read = feed.profile(indices), feed.work < budget * loaders.effort
        if not may_read:
            batch = feed.stand_in(len(indices), profile)
            if batch is not None:
                feed.stood_in = True
                return batch
        are_alike = not (feed.columns or feed.look.is_random or reads_values)
        distinct = indices[: math.ceil(_READING_FOR_A_BATCH / feed.look.cost)] if are_alike else indices
        # What the budget allows ends with it, and so says nothing of later steps.
        loaders.follower.charge(len(set(distinct)) * feed.look.cost, may_read)
        feed.note_read(distinct)
        feed.stood_in |= len(distinct) < len(indices)
        batch = self._reader.batch(distinct, len(indices))
        return feed.keep(self._reader, batch, len(indices), profile, always=not may_read)

    def _worst(self, feed: Feed, draws: list[int]) -> Any:
        profile = worst.profile(feed.columns, draws)
        batch = feed.stand_in(len(draws), profile, is_exact=True)
        if batch is not None:
            return batch
        feed.note_read(draws)
        batch = self._reader.batch_of_draws(draws) if feed.look.is_random else self._reader.batch(draws)
        return feed.keep(self._reader, batch, len(draws), profile, always=True)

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
            batches = self._batches * math.prod(
                loop.turns or _EPOCHS_ASSUMED for loop in loops.enclosing(USER) or [loops.UNKNOWN]
            )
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
        return [_plain(batch, self._reader) for batch in itertools.islice(sampler, most)]


def _plain(indices: Any, reader: Reader) -> list[int]:
    """Empty unless they are all places in the data set. A repeated sample is known by its real place."""
    try:
        numbers = list(map(operator.index, indices))
    except TypeError:
        return []
    if not numbers or min(numbers) < 0 or max(numbers) >= reader.length:
        return []
    return numbers if reader.length == reader.count else [number % reader.count for number in numbers]
