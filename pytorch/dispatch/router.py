"""One device's routes in one session: choosing what runs a call, and the job's side of the talk with its tuner."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from hipfind.kernels.errors import HipfindError
from hipfind.kernels.redaction import without_secrets
from hipfind.perfdb.db.peeking import Contents
from hipfind.torch.dispatch import hooks, native, standing_aside, tally, timing
from hipfind.torch.dispatch.launching import Kernel, is_capturing
from hipfind.torch.dispatch.link import TunerLink
from hipfind.torch.dispatch.route import SAMPLES, TICK_S, Patience, Route, Size
from hipfind.torch.dispatch.timed_calls import TimedCall
from hipfind.torch.dispatch.waiting import WaitingRules, with_baseline
from hipfind.torch.operations.binding import Part, Sizes
from hipfind.torch.operations.forms import NoProblemError
from hipfind.torch.settings import TorchSettings
from hipfind.torch.tuning import messages
from hipfind.torch.tuning.messages import Terms, Want

_MOST_ROUTES = 4096
_LOOKUP_S = {Contents.BUNDLE: 30.0, Contents.RESULTS: 5.0}
"""How long a call waits for a file on this machine to be read."""
_ASKED_FOR_LOOKUP_S = 3.0
_LONGEST_PAUSE_S, _QUEUE_TIMEOUT_S, _HURRIED_QUEUE_TIMEOUT_S = 0.3, 1.0, 30.0
_RESTART_S = 10.0
_MEMORY_TICKS = 5


class Router:
    """It raises nothing: after a failure it warns, and PyTorch runs the problem. `tally.changed` guards it."""

    def __init__(
        self,
        settings: TorchSettings,
        device: torch.device,
        contents: Contents,
        new_link: Callable[[], TunerLink],
        warn: Callable[[str], None],
        is_idle: Callable[[], bool],
    ) -> None:
        self.settings, self.device, self.warn = settings, device, warn
        self.routes: dict[Hashable, Route] = {}
        self.tuning_s = 0.0
        """What the job has lost to tuning: its waits, its pauses and the timing of PyTorch."""
        self.needs_attention = False
        """Whether the next call should `attend`. Only the job's own threads may use its GPU."""
        self._contents, self._new_link, self._is_idle = contents, new_link, is_idle
        self._link: TunerLink | None = None
        self._restart_s = 0.0
        self._began_s = time.monotonic()
        self._tickets: set[int] = set()
        self._lookups_are_late = self._is_closed = self._slice_is_wanted = self._is_paused = False
        self._samples: list[TimedCall] = []
        self._free_bytes = timing.free_bytes(device)
        self._rules = WaitingRules(settings, device, self.may_find)
        tally.routers.append(self)
        threading.Thread(target=self._tick_until_closed, name="hipfind-tick", daemon=True).start()

    # For a call.

    def route(self, part: Part, terms: Terms, is_compiled: bool) -> Route:
        key = part.family, terms, is_compiled
        with tally.changed:
            if (route := self.routes.get(key)) is None:
                if len(self.routes) >= _MOST_ROUTES:
                    raise NoProblemError(f"the job has called over {_MOST_ROUTES} kinds of layer")
                route = self.routes[key] = Route(next(tally.numbers), part, terms, is_compiled)
                route.patience = self._rules.patience(route)
                route.may_time_pytorch &= not self._rules.is_slow(route)
                tally.routes[route.number] = self, route
                if terms.deterministic and route.patience is Patience.NOTHING and self._contents is not Contents.BUNDLE:
                    route.refusal = "with deterministic algorithms on, what runs must not depend on what has been timed"
                elif self._link:
                    self._meet(route)
                else:
                    self._start_tuner()
            return route

    def before_call(self, route: Route, sizes: Sizes) -> tuple[Kernel | None, Size | Kernel | None]:
        """Waits if that is called for. Gives the kernel to launch or else, perhaps, what to time PyTorch for."""
        if not route.is_met or sizes in route.stored:
            self.look_up([(route, sizes)])
        if self.settings.strict:
            if not (route.refusal or route.candidate(sizes)):
                source = without_secrets(self.settings.url or self.settings.db or "the perf db")
                raise HipfindError(f"the job is strict, and {source} has no answer for {route.part.title(sizes)}")
        else:
            with tally.changed:
                want = self._rules.find_to_wait_for(route, sizes)
            if want:
                self.hurry([want])
        with tally.changed:
            self._publish(route)
            target = route.what_to_time(sizes)
            if (target or route.is_handing_over(sizes)) and is_capturing(self.device):
                return route.candidate(sizes) if route.is_handing_over(sizes) else route.choose(sizes), None
            if isinstance(target, Size):
                target.samples_begun += 1
                route.is_changed = True
            return None if target else route.choose(sizes), target

    def time(self, work: Callable[[], Any], route: Route, sizes: Sizes, target: Size | Kernel) -> Any:
        began_s = time.perf_counter()
        result, sample = timing.timed(work, self.device)
        with tally.changed:
            self._samples.append(TimedCall(sample, route, sizes, target))
            self.tuning_s += time.perf_counter() - began_s - sample.host_us / 1e6
            if isinstance(target, Kernel):
                self._read_samples()
        tally.count(native.Count(route.number, sizes, False, 1, sample.host_us, sample.host_us))
        return result

    def count(self, route: Route, count: native.Count, tick: int) -> None:
        is_first_convolution = route.count(count, tick) and route.part.operation == "conv"
        if is_first_convolution and self._rules.note_first_call(count.first_us / 1e6):
            for each in filter(self._rules.is_slow, self.routes.values()):
                each.may_time_pytorch, each.is_changed = False, True
                if each.patience is not Patience.A_WINNER and self.may_find:
                    each.patience = Patience.A_VARIANT
                self._publish(each)

    def attend(self) -> None:
        """Does what needs the job's own thread: reading events and free memory, and pausing for a slice."""
        with tally.changed:
            if is_capturing(self.device):
                return
            self._read_samples()
            self._free_bytes = timing.free_bytes(self.device)
            is_wanted, self._slice_is_wanted = self._slice_is_wanted, False
            self._is_paused |= is_wanted
            self.needs_attention = self._is_paused
        if is_wanted:
            began_s = time.monotonic()
            self._is_paused &= timing.finish_queued_work(self.device, _QUEUE_TIMEOUT_S)
            self._send(messages.Paused(time.monotonic() - began_s))
        with self._losing_time(), tally.changed:
            tally.changed.wait_for(lambda: not self._is_paused, _LONGEST_PAUSE_S)
            self._is_paused, self.needs_attention = False, self._slice_is_wanted

    # Waiting.

    def look_up(self, problems: Sequence[tuple[Route, Sizes]]) -> None:
        """Fetches what is stored. By default it waits only for a file on this machine that is known to hold results."""

        def are_met() -> bool:
            return not self._link or all(route.is_met or route.refusal for route, _ in problems)

        def are_fetched() -> bool:
            return not self._link or not any(sizes in route.stored for route, sizes in problems)

        timeout_s = _LOOKUP_S.get(self._contents, 0.0)
        if self.settings.mode or not self.settings.baseline:
            timeout_s = timeout_s or _ASKED_FOR_LOOKUP_S
        with self._losing_time(), tally.changed:
            if self.settings.strict or any(route.terms.deterministic for route, _ in problems):
                timeout_s = threading.TIMEOUT_MAX
            elif self._lookups_are_late:
                timeout_s = 0.0
            is_in_time = tally.changed.wait_for(are_met, timeout_s)
            asked = [(route, sizes) for route, sizes in problems if sizes in route.stored]
            for route, sizes in asked:
                self._send(messages.LookUp(route.number, sizes))
            self._lookups_are_late |= not (is_in_time and tally.changed.wait_for(are_fetched, timeout_s))
            for route, sizes in asked:
                route.stored.discard(sizes)
                route.is_changed = True

    def hurry(self, wants: Sequence[Want]) -> None:
        """Has these found now, and waits for them."""
        with self._losing_time():
            if not is_capturing(self.device):
                timing.finish_queued_work(self.device, _HURRIED_QUEUE_TIMEOUT_S)
            with tally.changed:
                self._start_tuner()
                self._tickets.add(ticket := next(tally.numbers))
                self._send(messages.Hurry(ticket, wants))
                tally.changed.wait_for(lambda: ticket not in self._tickets or not self._link)

    def finish_tuning(self) -> None:
        standing_aside.come_back()
        tally.collect()
        timing.finish_queued_work(self.device, _HURRIED_QUEUE_TIMEOUT_S)
        with tally.changed:
            self._read_samples()
            self._restart_s = 0.0
            self._start_tuner()
            tally.changed.wait_for(
                lambda: not self._link or all(it.is_met or it.refusal for it in self.routes.values())
            )
            wants = [] if self._contents is Contents.BUNDLE else self._wants()
            wants = [with_baseline(tally.routes[want.route][1], want) for want in wants]
        if self.settings.mode == "fast":
            wants = [want for want in wants if not want.is_family]
        if wants:
            if self.device.type == "cuda" and timing.free_bytes(self.device) < torch.cuda.memory_reserved(self.device):
                torch.cuda.empty_cache()
            self.hurry(wants)
        with tally.changed:
            tally.changed.wait_for(lambda: not self._link or not hooks.awaits_dispatcher())
        self._tick(0)

    def expect(self, problems: Sequence[tuple[Route, Sizes]], wait: bool) -> None:
        """A compiled graph will call these. Their finds start now, beside the rest of the compile."""
        self.look_up(problems)
        with tally.changed:
            for route, sizes in problems:
                route.size(sizes).is_expected = True
                route.keep_steady(sizes)
            untuned = [(route, sizes) for route, sizes in problems if not (route.refusal or route.is_tuned(sizes))]
            wants = [
                with_baseline(route, route.want(sizes)) for route, sizes in untuned if not route.terms.deterministic
            ]
            if not (wait and self.may_find):  # a vendor that is ruled out leaves only our kernels
                uncovered = [
                    (it, sizes)
                    for it, sizes in untuned
                    if it.patience is Patience.A_VARIANT and not it.candidate(sizes)
                ]
                wants = [Want(route.number, sizes, is_family=True) for route, sizes in uncovered]
        if wants:
            self.hurry(list(dict.fromkeys(wants)))
        self._tick(0)

    def close(self) -> None:
        """The tuner stores what is left undone."""
        tally.collect()
        with tally.changed:
            self._send_state()
            link, self._link, self._is_closed = self._link, None, True
            for route in self.routes.values() if native.library else ():
                native.library.set_route(route.number, None)
            tally.changed.notify_all()
        if link:
            link.finish()

    @property
    def saved_s(self) -> float:
        return sum(route.saved_us for route in self.routes.values()) / 1e6

    @property
    def may_find(self) -> bool:
        return self.settings.mode != "fast" and self._contents is not Contents.BUNDLE

    @contextmanager
    def _losing_time(self) -> Iterator[None]:
        began_s = time.perf_counter()
        try:
            yield
        finally:
            self.tuning_s += time.perf_counter() - began_s

    # The talk with the tuner.

    def _start_tuner(self) -> None:
        if self._link or self._is_closed or time.monotonic() < self._restart_s:
            return
        self._restart_s = time.monotonic() + _RESTART_S
        try:
            self._link = link = self._new_link()
        except OSError as error:
            self.warn(f"cannot start its tuner: {error}")
            return
        selector = self.settings.cpu or "cpu"
        if self.device.type != "cpu":
            selector = f"{'hip' if torch.version.hip else 'cuda'}:{self.device.index}"
        link.start(self.settings, selector, self._hear)
        for route in self.routes.values():
            self._meet(route)

    def _meet(self, route: Route) -> None:
        if not route.refusal:
            operands = {name: form.to_json() for name, form in route.part.operands.items()}
            self._send(messages.Meet(route.number, route.part.to_json(), operands, route.terms))
            time.sleep(0)  # lets the sending thread run, so that the lookup overlaps the rest of this call

    def _send(self, message: object) -> None:
        if link := self._link:
            link.send(message)

    def _hear(self, message: Any) -> None:
        with tally.changed:
            number = message.want.route if isinstance(message, messages.Failed) else getattr(message, "route", 0)
            try:
                if number in tally.routes:
                    self._hear_of_route(tally.routes[number][1], message)
                else:
                    self._hear_other(message)
            except HipfindError as error:
                self.warn(f"cannot load a kernel: {error}")
            tally.changed.notify_all()

    def _hear_of_route(self, route: Route, message: Any) -> None:
        match message:
            case messages.Met(_, refusal, stored_sizes, us_per_byte):
                route.us_per_byte = us_per_byte
                route.is_met, route.refusal, self._lookups_are_late = True, refusal, False
                route.stored = set(stored_sizes) - route.settled
            case messages.Variants(_, variants, took_s):
                if took_s:
                    self._rules.note_find(took_s)
                for found in variants:
                    route.add_variant(variant := Kernel.of(found, self.device))
                    if variant.pytorch_us and not found.pytorch_us:
                        self._send(messages.VariantBaseline(route.number, variant.id, variant.pytorch_us))
            case messages.Result(_, sizes, winner, baseline, note, is_complete):
                route.stored.discard(sizes)
                if winner:
                    size = route.size(sizes)
                    size.winner, size.is_complete, size.note = Kernel.of(winner, self.device), is_complete, note
                    if len(size.samples_us) < SAMPLES:  # the job's own timing of PyTorch is the better one
                        size.baseline = baseline or size.baseline
                    route.settled.add(sizes)
            case messages.Failed(_, reason, retry_in_s):
                route.failure, route.retry_s = reason, time.monotonic() + retry_in_s
                if retry_in_s < math.inf:
                    self.warn(f"cannot tune {route.part.title()}: {reason}")
        route.is_changed = True
        self._publish(route)

    def _hear_other(self, message: Any) -> None:
        match message:
            case messages.Done(ticket):
                self._tickets.discard(ticket)
            case messages.Trouble(text):
                self.warn(text)
            case messages.SliceWanted():
                self._slice_is_wanted = True
                self._ask_for_attention()
            case messages.SliceOver():
                self._slice_is_wanted = self._is_paused = False
            case messages.Dispatcher(code, cause):
                hooks.offer_dispatcher(code, cause)
                standing_aside.come_back_soon()
            case None if not self._is_closed:
                self._link, self._is_paused = None, False
                self._tickets.clear()
                standing_aside.come_back_soon()
                self.warn("has lost its tuner, and will start another")

    def _tick_until_closed(self) -> None:
        for tick in itertools.count(1):
            time.sleep(TICK_S)
            if self._is_closed:
                return
            self._tick(tick)

    def _tick(self, tick: int) -> None:
        tally.collect()
        with tally.changed:
            if self._is_closed:
                return
            for route in self.routes.values():
                route.drop_unsteady()
                self._publish(route)
            is_ripe = self._send_state()
            if is_ripe:
                self._start_tuner()
            if self._samples or (is_ripe and tick % _MEMORY_TICKS == 0):
                self._ask_for_attention()

    def _wants(self) -> list[Want]:
        wants = [want for route in self.routes.values() for want in route.wants()]
        wants = list({want.key: want for want in sorted(wants, key=lambda want: want.is_ripe)}.values())
        return sorted(wants, key=lambda want: -want.calls_per_s * (want.time_us or 0.0))

    def _send_state(self) -> bool:
        """Returns whether anything is ripe for tuning."""
        if self._contents is Contents.BUNDLE:
            return False
        wants = [want for want in self._wants() if self.may_find or not want.is_family]
        elapsed_s = time.monotonic() - self._began_s
        self._send(
            messages.JobState(
                wants, elapsed_s, self.saved_s, self._free_bytes, self._is_idle(), standing_aside.is_aside()
            )
        )
        return any(want.is_ripe for want in wants)

    def _ask_for_attention(self) -> None:
        self.needs_attention = True
        if native.library:
            native.library.want_python(True)

    def _publish(self, route: Route) -> None:
        if route.is_changed and native.library and not self._is_closed:
            route.is_changed = False
            native.library.set_route(route.number, route.table())

    def _read_samples(self) -> None:
        unread, self._samples = self._samples, []
        for each in unread:
            if not each.sample.is_ready:
                self._samples.append(each)
            elif news := each.record():
                self._send(news)
            self._publish(each.route)
