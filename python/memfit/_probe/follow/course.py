"""The run as a whole: how far it has come, when to give it up, and what it would still pile up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import allocator
from ..core import channel, ending
from ..core.users_code import LIBRARY, USER, stack_key
from ..data.loaders import Loaders
from ..outline import Outline
from ..trial import growth
from ..trial.passes import length
from ..trial.peak import Peak
from ..trial.progress import FEWEST_STEPS, Progress
from . import bounds, loops
from .ballast import Ballast
from .bounds import Bounds
from .horizon import Guide, Scout
from .kinds import Kind
from .overhead import Overhead
from .pace import Event, Pace
from .reasons import Pile
from .repeats import Repeats

# A pile is worth a word, and a whole trial at each size, from this share of the peak.
_NOTABLE_SHARE = 0.01
_BYTES_PER_UNIT = 5_000
# No step is skipped this early, so a repeat of the trial has the same peak by then.
_OPENING = 6
# A turn is rare if it makes at most one in this many events.
_RARE = 20
# Heavy accumulation may use up the bound before the optimizer's state has been seen.
_OVERTIME = 10


class Course:
    def __init__(self, trial: dict[str, Any], progress: Progress, peak: Peak) -> None:
        follow = trial["follow"]
        self._progress, self._peak, self._room, self._effort = (
            progress,
            peak,
            follow["room_bytes"],
            follow["effort"],
        )
        self._is_whole, self._is_recorded = follow["whole"], bool(channel.setting("explain"))
        self._bounds = Bounds(self._effort, self._is_whole)
        self.pace = Pace(self._bounds, follow["skips"])
        self.pace.has_allowance = self._is_whole or trial["horizon"] is None
        self.ballast = Ballast(lambda size: torch.empty(size, dtype=torch.uint8, device="cuda"))
        self.loaders = Loaders(follow, self._charge_as_skipped) if follow["stand_ins"] else None
        self._guide = Guide(trial["horizon"], self.pace, progress) if trial["horizon"] else None
        self._scout = None if self._is_whole or self._guide else Scout(self.pace, progress)
        self._pile, self._overhead = Pile(), Overhead()
        self.correction: Callable[[], int] = int
        # Calls with inputs of the same sizes took different amounts.
        self.has_uneven_calls = False
        self._may_skip_passes = follow["skips"] and trial["cuts"] == "all"
        # A job that counts on whole passes fails on these as on cut ones.
        self._repeats = Repeats(self._is_whole, lambda: channel.send_once("cut", loader="other"))
        self._work = 0.0
        self._kind: Kind | None = None
        self._call: Kind | None = None
        self._peak_bytes = self._streamed = 0
        self._total_steps: int | None = None
        # What the rest of the run would add: the visits still to stand for, and the bytes and steps of each.
        self._debt: tuple[float, float, float] | None = None
        self._debtor = self.pace.turn
        self._was_given_up = False
        self._outer_loop: list[loops.Loop] = []
        peak.reasons = self._reasons

    def charge(self, work: float) -> None:
        self._work += work
        self.pace.charge(work * (bounds.RECORDING if self._is_recorded and not self.pace.is_awake else 1))

    def charge_aside(self, work: float) -> None:
        """For work that is done whatever the pace is."""
        self._bounds.charge(work, is_real=True)
        if self._bounds.spent > _OVERTIME:
            self._give_up()

    def _charge_as_skipped(self, work: float) -> None:
        self._bounds.charge(work, is_real=False)

    def on_pass(self, loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        self._charge_as_skipped(bounds.PASS)
        # A short trial only forecasts.
        self.pace.has_allowance = self._is_whole
        self._note_outer_loop()
        loaders, dataset = self.loaders, getattr(loader, "dataset", None)
        if loaders is None or not self._may_skip_passes or not loaders.serves(dataset):
            return batches
        key = (id(dataset), getattr(loader, "batch_size", None), length(loader), stack_key())
        live = allocator.live_bytes() + self.correction()
        return self._repeats.watch(key, batches, live, lambda: loaders.tiny_batch(loader))

    def on_batch(self, dataset: object, batch: Any, samples: int) -> None:
        outline = Outline(batch)
        self.pace.note_batch(hash(tuple(outline.traits.items())), tuple(outline.sizes.values()))
        if self.loaders is not None and self.loaders.serves(dataset):
            self.loaders.note_delivered(dataset, outline)
        else:
            self._streamed += samples
            size = sum(tensor.numel() * tensor.element_size() for tensor in outline.tensors if tensor.is_cpu)
            self._charge_as_skipped(2 * samples + size / _BYTES_PER_UNIT)

    def see(self, reading: allocator.Reading) -> None:
        if not self.pace.is_awake:
            self._peak.note(reading.peak)
        self._peak_bytes = reading.peak
        if self.pace.events == _OPENING:
            channel.send("opening", events=_OPENING, peak_bytes=reading.peak)
        self.pace.headroom = reading.peak // 4 if self._room is None else self._room - reading.peak

    def live(self, kind: Kind, live: int) -> int:
        return self.ballast.follow(kind.number, live, self.pace.turn.visits > 1)

    def decide(self, kind: Kind, event: Event) -> None:
        pace, progress = self.pace, self._progress
        self._kind, self._call = kind, kind if event.is_call else self._call
        position = None if kind.has_graph else progress.place_in_pass()
        is_slack = position is not None and position[0] < position[1] - 2
        if self._is_recorded and pace.turn.drift.hidden:
            # Ballast would be a tensor with no line and no holder.
            event = event._replace(can_skip=False)
        pace.runs(event, is_slack)
        self._repeats.note(kind.number, event.is_call, self._work)
        self._work = 0
        progress.is_skipping = not pace.is_awake
        for part in (self._scout, self._guide):
            if part is not None:
                part.on_event(event.is_call)
        if event.is_call:
            self._charge_as_skipped(self._overhead.on_call(not pace.is_awake))
            self._follow_growth(kind, event)
            if pace.turn.visits * _RARE < pace.events:
                self._note_outer_loop()
        self._check_bounds(event)

    def _follow_growth(self, kind: Kind, event: Event) -> None:
        pace = self.pace
        if pace.has_grown and pace.turn.visits > 2:
            self._pile.note(event.live - self.ballast.bytes)
        if pace.owed and not self._is_recorded:
            self.ballast.add(pace.owed, kind.number, event.live)
        if self._debt and self._debt[0] > 0 and pace.turn is self._debtor:
            visits, rate, steps = self._debt
            paid = min(visits, max(pace.headroom / 4 / rate, 1)) if self._room else visits
            self._debt = (visits - paid, rate, steps)
            self._progress.omit(round(paid * steps))
            pace.turn.drift.live += math.ceil(paid * rate)
            pace.wake(is_moment=False, rounds=1)
            self.ballast.add(math.ceil(paid * rate), kind.number, event.live)

    def _check_bounds(self, event: Event) -> None:
        limits, pace, progress = self._bounds, self.pace, self._progress
        if self._guide is not None and self._guide.ends_trial(event.is_call):
            ending.stop()
        if progress.was_cut or (self._scout is not None and self._scout.has_seen_enough(event, limits.spent)):
            limits.note_cut()
        if limits.wants_checkpoint and not progress.was_cut:
            limits.checkpoint(self._share_done(), progress.has_optimizer or progress.backwards > 0)
        if (
            limits.is_impatient
            and self._debt is None
            and event.is_call
            and pace.turn.visits * _RARE > pace.events
        ):
            self._plan_debt(event)
        if self._debt is not None and self._debt[0] > 0 and limits.spent < _OVERTIME:
            return
        if limits.is_impatient:
            progress.allow_cuts()
        lacks_state = progress.backwards > 0 and progress.steps < FEWEST_STEPS and limits.spent < _OVERTIME
        is_measured = pace.is_settled or not self.ballast.bytes or limits.spent > _OVERTIME
        if limits.is_reached(pace.is_settled) and is_measured and not lacks_state:
            self._give_up()

    def _give_up(self) -> None:
        self._was_given_up = True
        ending.stop()

    def _share_done(self) -> float | None:
        progress = self._progress
        done = loops.share_done(loops.enclosing(USER, LIBRARY), progress.place_in_pass())
        if progress.planned_steps:
            done = progress.steps / progress.planned_steps
        if done and progress.steps and progress.phase != "evaluation":
            self._total_steps = round(progress.steps / done)
        return done

    def _plan_debt(self, event: Event) -> None:
        turn, progress = self.pace.turn, self._progress
        self._debtor, self._debt = turn, (0, 0, 0)
        rate = turn.drift.rate(event.stretch)
        if not rate or progress.was_cut:
            return
        trains = progress.phase not in ("evaluation", "inference")
        position, done = progress.place_in_pass(), self._share_done()
        if position is not None and not trains:
            visits: float = position[1] - position[0]
        else:
            visits = turn.visits * (1 - done) / done if done else 0
        if visits and not self._is_recorded:
            self._debt = (visits, rate, progress.steps / turn.visits if trains else 0)
            channel.caveat("growth-carried", rate=growth.size(rate))
        else:
            growth.warn(rate, "call of the model")

    def _note_outer_loop(self) -> None:
        loop = next((loop for loop in loops.enclosing(USER) if loop.may_stop_early), None)
        if loop is not None and [loop[:4]] != [known[:4] for known in self._outer_loop[-1:]]:
            self._outer_loop = [*self._outer_loop[-1:], loop]

    def _stopped_early(self) -> bool:
        """Whether a loop that a constant loss could end has ended before its time."""
        if not self._outer_loop:
            return False
        earlier, last = self._outer_loop[0], self._outer_loop[-1]
        if last.turn is None or last.turns is None:
            return False
        if last.turn + max(abs(last.turn - (earlier.turn or 0)), 1) >= last.turns - 1 + (earlier is last):
            return False
        place = f"{last.file}:{last.line}"
        channel.caveat("ended-by-metric", place=place, turn=f"{last.turn + 1:,}", turns=f"{last.turns:,}")
        return True

    def _reasons(self) -> tuple[list[str], dict[str, Any] | None]:
        kind, call = self._kind, self._call
        sample = next(filter(None, self.loaders.in_flight), None) if self.loaders else None
        reasons = [(call and call.reason) or (kind and kind.reason)]
        if sample is not None:
            reasons.append(f"with sample {sample['index']:,}, which has {sample['size']}")
        elif call is not None and call.shape and call.shape_has_grown:
            reasons.append(f"with an input of {' x '.join(map(str, call.shape))}")
        if ending.ran_out() and self.pace.grows:
            self._pile.note(allocator.live_bytes() - self.ballast.bytes, is_last_chance=True)
        piled = self._pile.bytes + self.ballast.bytes
        if self._pile.holder and piled > self._peak_bytes * _NOTABLE_SHARE:
            reasons.append(f"with what has piled up in `{self._pile.holder}`")
        return [reason for reason in reasons if reason], sample

    def sum_up(self, stopped: bool) -> tuple[dict[str, Any], dict[str, Any] | None, bool]:
        """The coverage, the horizon for later trials, and whether this one is as good as the first."""
        progress, guide = self._progress, self._guide
        ended = not (stopped or progress.was_cut or (guide is not None and guide.has_leapt))
        whole_run = ended and not self._stopped_early()
        counts = self.loaders.sum_up(whole_run, self.has_uneven_calls) if self.loaders else None
        if self._was_given_up or (self._is_whole and progress.was_cut):
            channel.caveat("run-unseen", effort=f"{self._effort * 10:g}")
        coverage = {
            "whole_run": whole_run,
            "total_steps": progress.steps
            if whole_run
            else self._total_steps or progress.planned_steps or None,
            "samples_seen": (counts[0] if counts else 0) + self._streamed or None,
            "samples_total": counts[1] if counts and not self._streamed else None,
        }
        grew_much = self._pile.bytes + self.ballast.bytes > (self._room or self._peak_bytes) * _NOTABLE_SHARE
        horizon = (
            self._scout.horizon(self._bounds.spent, grew_much or self.ballast.was_used)
            if self._scout
            else None
        )
        return coverage, horizon, guide is not None and guide.stands_for_whole_run
