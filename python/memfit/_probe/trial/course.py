"""Obeys the follower: reads how far the run has come, carries growth to its end, and stops it."""

from __future__ import annotations

import math
import os
from typing import Any

import torch

from .. import allocator
from ..calls.reasons import Reasons
from ..core import channel, ending
from ..core.users_code import LIBRARY, USER, current_place
from ..data.loaders import Loaders
from ..learning import pace
from . import loops, standing

# No step is skipped this early, so a repeat of the trial has the same peak by then.
_OPENING = 6
# Scalar losses kept in a list grow by less, and take millions of steps to matter.
_LEAST_GROWTH = 16 * 1024
# A library's own loops are read only in a run this long, since its files are slow to parse.
_LONG_RUN = 500


class Course:
    def __init__(self, follower: Any, trial: dict[str, Any]) -> None:
        self.follower, self._follow = follower, trial["follow"] or {}
        self.reasons = Reasons(follower)
        self.loaders = Loaders(self._follow, follower) if self._follow.get("stand_ins") else None
        self._is_verbose, self._is_recorded = channel.setting("verbose"), channel.setting("explain")
        self._exits = loops.Exits()
        self._places: dict[int, str] = {}
        self._total_steps: int | None = None
        self._carried: torch.Tensor | None = None
        self._was_given_up = False
        self._done, self._peak_bytes, self._told = 0.0, 0, -1
        pace.levels_off = trial["levels_off"]

    def on_event(self, is_call: bool, site: int, reading: allocator.Reading) -> None:
        follower = self.follower
        if is_call and site not in self._places:
            self._places[site] = current_place()
        if is_call and self._is_verbose:
            _say(follower.log(self._places[site]))
        if follower.is_skipping:
            self.reasons.note_peak(reading.peak)
        elif follower.events == _OPENING and self._follow and site:
            channel.send("opening", events=_OPENING, peak_bytes=reading.peak)
        self._peak_bytes = reading.peak
        if standing.is_asked_to_stop and is_call:
            ending.stop()
        while order := follower.order():
            self._obey(order, reading)

    def tell_standing(self) -> None:
        """Called in a thread of the probe's."""
        follower, told, self._told = self.follower, self._told, self.follower.events
        if follower.events != told:
            channel.send(
                "standing",
                steps=follower.steps,
                total_steps=follower.planned_steps or self._total_steps,
                share_done=min(max(self._done, follower.share_spent if self._follow else 0), 1),
                peak_bytes=self._peak_bytes,
                has_settled=follower.has_settled,
            )

    def _obey(self, order: str, reading: allocator.Reading) -> None:
        if order == "look":
            self.follower.note_share_done(self.look())
            if self.follower.growth(False):
                self.reasons.pile.note(reading.live)
        elif order == "carry":
            self._carry(reading)
        else:
            if order == "stop-in-loop":
                channel.caveat("stopped-early")
            self._was_given_up = order == "give-up"
            ending.stop()

    def charge_aside(self, work: float) -> None:
        """For calls that are no events: those on the CPU, and in other threads."""
        self.follower.charge(work, True)
        if self._follow and self.follower.is_past_overtime:
            self._obey("give-up", allocator.read([]))

    def note_reads(self, model_reads_values: bool) -> None:
        if model_reads_values and self.loaders is not None:
            self.loaders.models_read_values = True

    def look(self) -> float | None:
        """The share of the run that is done."""
        follower, own = self.follower, loops.enclosing(USER)
        self._exits.note(own, follower.events, follower.is_training)
        for loop in filter(lambda it: it.date_test and follower.is_training, own):
            channel.caveat("guess-steers", place=f"{loop.place.rpartition(':')[0]}:{loop.date_test}")
        done: float | None
        in_stage: float | None
        if follower.planned_steps:
            done = in_stage = follower.steps / follower.planned_steps
        else:
            around = own if own or follower.events < _LONG_RUN else loops.enclosing(LIBRARY)
            shares = [
                loops.share_done(around[start:], follower.place_in_pass) for start in range(len(around))
            ]
            done, in_stage = next(iter(shares), None), next((it for it in shares if it is not None), None)
        if follower.is_training:
            pace.note_share_done(in_stage)
            self._done = done or 0
            if done and follower.steps and not (follower.was_cut and self._total_steps):
                self._total_steps = round(follower.steps / done)
        return done

    def _carry(self, reading: allocator.Reading) -> None:
        """Takes at once what the steps beyond the bound would pile up. They do not count as seen."""
        follower, (rate, visits), done = self.follower, self.follower.growth(False), self.look()
        if follower.place_in_pass and not follower.is_training:
            visits_left = follower.place_in_pass[1] - follower.place_in_pass[0]
        else:
            visits_left = visits * (1 - done) / done if done else 0
        pile = self.reasons.pile
        pile.note(reading.live, is_last_chance=True)
        size = math.ceil(min(rate * visits_left, pile.room))
        if size and not self._is_recorded:
            channel.caveat("growth-carried", rate=_size(rate))
            if (room := self._follow["room_bytes"]) is not None and follower.is_training:
                visits_to_fill = min(max(room - reading.peak, 0), size) / rate
                self.reasons.steps_carried = round(visits_to_fill * follower.steps / visits)
            self._carried, pile.bytes = torch.empty(size, dtype=torch.uint8, device="cuda"), pile.bytes + size

    def sum_up(self, was_stopped: bool) -> dict[str, Any]:
        """The trial's coverage. Says what it has not seen."""
        follower = self.follower
        _say(follower.log(None) if self._is_verbose else [])
        ended = not (was_stopped or follower.was_cut)
        early = self._exits.left_early(follower.events) if ended else None
        if early is not None:
            channel.caveat("ended-by-metric", place=early[0], turns=early[1])
        if self._was_given_up or (self._follow.get("whole") and follower.was_cut):
            channel.caveat("run-unseen", effort=f"{self._follow['effort'] * 10:g}")
            if follower.costliest and follower.share_run > follower.share_skipped:
                site, reason = follower.costliest
                channel.caveat("steps-not-skipped", place=self._places[site], reason=reason)
        if follower.has_skipped and not follower.has_allowance:
            channel.caveat("blocks-still-moving")
        growth = None if ended or self._carried is not None else follower.growth(True)
        if growth and growth[0] >= _LEAST_GROWTH:
            channel.caveat("memory-grows", rate=_size(growth[0]), unit="call of the model")
        whole_run = ended and early is None
        seen, total = self.loaders.sum_up(whole_run) if self.loaders else (None, None)
        total_steps = follower.steps if whole_run else follower.planned_steps or self._total_steps
        return {
            "whole_run": whole_run,
            "total_steps": total_steps,
            "samples_seen": seen,
            "samples_total": total,
        }


def _size(rate: float) -> str:
    return f"{rate / 2**20:.1f} MiB" if rate >= 2**20 else f"{rate / 2**10:.1f} KiB"


def _say(lines: list[str]) -> None:
    for line in lines:
        # The return takes the line from a progress bar.
        os.write(2, f"\rmemfit: {line}\n".encode(errors="replace"))
