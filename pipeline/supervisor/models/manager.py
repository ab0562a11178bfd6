"""The declared models: which are loaded, and the steps that load, replace and unload them.

Those steps are generators. They yield while they wait, so that the supervisor's loop goes on.
"""

import itertools
import logging
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from pipeline.config import Config, Declared, Settings
from pipeline.errors import NoRoomError, RequestError, StageDiedError, StartupError
from pipeline.messages.control import Order
from pipeline.messages.status import ModelStatus
from pipeline.planning.memory import InUse, combined, fit, least_use
from pipeline.planning.model_info import Model
from pipeline.supervisor.background import in_thread
from pipeline.supervisor.models.instance import ModelCopy
from pipeline.supervisor.models.placement import Cores
from pipeline.supervisor.models.resolve import find_model, naming
from pipeline.supervisor.processes.manager import Crew

log = logging.getLogger(__name__)

Steps = Generator[None, None, None]


@dataclass(eq=False)
class _Slot:
    declared: Declared
    copies: list[ModelCopy] = field(default_factory=list)  # starting, serving or draining
    serving: ModelCopy | None = None
    loading: bool = False
    cancelled: bool = False  # the load that is under way
    error: str | None = None
    lost: str = ""  # why it failed while it was serving

    def status(self) -> ModelStatus:
        status = ModelStatus(
            "failed" if self.error else "unloaded", error=self.error, lost=bool(self.lost)
        )
        status.memory = sum(copy.memory for copy in self.copies)
        if self.serving:
            status.state = "reloading" if self.loading else "loaded"
            status.serving = self.serving.number
        elif self.loading or self.copies:
            status.state = "loading" if self.loading else "unloading"
        return status


class Catalog:
    def __init__(self, config: Config, crew: Crew, cores: Cores) -> None:
        self.revision = 0  # grows whenever requests must go elsewhere
        self.started = False
        self._config = config
        self._crew = crew
        self._cores = cores
        self._slots = {each.name: _Slot(each) for each in config.models}
        self._numbers = itertools.count(1)

    @property
    def copies(self) -> list[ModelCopy]:
        return [copy for slot in self._slots.values() for copy in slot.copies]

    @property
    def served(self) -> list[Model]:
        return [slot.serving.model for slot in self._slots.values() if slot.serving]

    def statuses(self) -> dict[str, ModelStatus]:
        return {name: slot.status() for name, slot in self._slots.items()}

    def start(self) -> Steps:
        """Raises StartupError if a model for the start cannot be loaded."""
        yield from self._load([s for s in self._slots.values() if s.declared.load_at_start])
        self.started = True
        yield from self._until_heard()

    def obey(self, order: Order) -> Steps:
        """Ends once every frontend has the outcome. Raises RequestError."""
        slot = self._slots[order.model]
        if not self.started or (slot.loading and order.action != "unload"):
            message = f"{'The model' if slot.loading else 'The server'} is already loading."
            raise RequestError(message, status=409, code="model_loading")
        if order.action == "load" and slot.serving:
            yield from self._until_heard()
            return
        earlier = list(slot.copies)
        if order.action == "unload":
            slot.cancelled, slot.error = slot.loading, None
            self._serve(slot, None)
        else:
            try:
                yield from self._load([slot])
            except StartupError as error:
                raise self._refusal(slot, error) from None
        while order.action != "load" and (slot.cancelled or set(earlier) & set(slot.copies)):
            yield
        while self._crew.is_exiting([unit for copy in earlier for unit in copy.units]):
            yield
        yield from self._until_heard()

    def tend(self) -> None:
        """Removes the copies that have drained or failed. Raises if the last model is lost."""
        progress = self._crew.progress()
        for name, slot in self._slots.items():
            for copy in [each for each in slot.copies if each.capacity]:
                if failure := copy.failure:
                    if copy is slot.serving:
                        self._serve(slot, None)
                        slot.error = slot.lost = failure
                        self._end_if_all_is_lost(but=copy)
                        log.error("%s has failed, and is unloaded: %s", name, failure)
                    self._remove(slot, copy)
                elif copy.retired_at and all(
                    each.revision >= copy.retired_at and copy.number not in each.busy_copies
                    for each in progress
                ):
                    log.info("%s: a copy has drained, and is unloaded", name)
                    self._remove(slot, copy)
        self._end_if_all_is_lost()

    def _end_if_all_is_lost(self, but: ModelCopy | None = None) -> None:
        slots = self._slots.values()
        lost = next((slot.lost for slot in slots if slot.lost), None)
        if lost and not any(slot.loading for slot in slots) and set(self.copies) <= {but}:
            raise StageDiedError(lost)

    def _load(self, slots: list[_Slot]) -> Steps:
        """All are placed, in order, before any starts. If one fails, none is left."""
        copies: dict[_Slot, ModelCopy] = {}
        with ExitStack() as always, ExitStack() as on_failure:
            for slot in slots:
                slot.loading, slot.error = True, None
                always.callback(_settle, slot)
            found = {slot: in_thread(find_model, slot.declared.settings) for slot in slots}
            # A killed process keeps its memory and its device until it has exited.
            while not all(each.done() for each in found.values()) or self._crew.is_exiting():
                yield from _pause(slots)
            for slot in slots[:1]:  # its fault comes first, though nothing is kept for it
                with naming(slot.declared.name, self._config):
                    found[slot].result()
            least = {slot: self._least(slot, found[slot]) for slot in slots[1:]}
            for slot in slots:
                least.pop(slot, None)
                with naming(slot.declared.name, self._config):
                    copies[slot] = self._place(
                        slot, *found[slot].result(), combined(least.values())
                    )
                on_failure.callback(self._remove, slot, copies[slot])
            while not all(copy.ready for copy in copies.values()):
                yield from _pause(slots)
                for slot, copy in copies.items():
                    with naming(slot.declared.name, self._config):
                        if failure := copy.failure:
                            raise StartupError(failure)
            on_failure.pop_all()
        for slot, copy in copies.items():
            copy.open()
            self._serve(slot, copy)
            log.log(
                logging.INFO if self.started else logging.DEBUG, "%s is loaded", slot.declared.name
            )

    def _least(self, slot: _Slot, found: Future[tuple[Settings, Model]]) -> InUse:
        """The memory that the models before it must leave. Placing it will report any fault."""
        with naming(slot.declared.name, self._config):
            settings, model = found.result()
            with suppress(NoRoomError):
                return least_use(self._config, settings, model.architecture, self._cores.gpus)
        return InUse()

    def _place(self, slot: _Slot, settings: Settings, model: Model, reserved: InUse) -> ModelCopy:
        used = combined(copy.in_use() for copy in self.copies)
        shape, gpus = model.architecture, self._cores.gpus
        settings, memory = fit(self._config, settings, shape, used, reserved, gpus)
        taken = [berth for x in self.copies if x not in slot.copies for berth in x.berths]
        berths = self._cores.assign(settings, taken, [b for x in slot.copies for b in x.berths])
        copy = ModelCopy(next(self._numbers), settings, model, memory, berths, self._crew)
        slot.copies.append(copy)
        self._crew.hire(copy.units)
        return copy

    def _serve(self, slot: _Slot, copy: ModelCopy | None) -> None:
        self.revision += 1
        if slot.serving:
            slot.serving.retired_at = self.revision
        slot.serving, slot.lost = copy, ""

    def _remove(self, slot: _Slot, copy: ModelCopy) -> None:
        slot.copies.remove(copy)
        self._crew.dismiss(copy.units)

    def _until_heard(self) -> Steps:
        self.revision = revision = self.revision + 1
        while any(each.revision < revision for each in self._crew.progress()):
            yield

    def _refusal(self, slot: _Slot, error: StartupError) -> RequestError:
        name, cause = slot.declared.name, error.__cause__ or error
        log.error("%s could not be loaded: %s", name, cause)
        message = f"The model {name!r} could not be loaded: {cause}."
        if not isinstance(cause, NoRoomError):
            slot.error = str(cause)
            return RequestError(message, status=500, code="model_load_failed")
        if slot.serving:
            message = f"There is no room for a second copy of {name!r}: {cause}. The first still "
            message += "serves. Unload and then load it, which refuses its requests meanwhile."
        return RequestError(message, status=507, code=cause.code)


def _settle(slot: _Slot) -> None:
    slot.loading = slot.cancelled = False


def _pause(slots: list[_Slot]) -> Iterator[None]:
    yield
    if any(slot.cancelled for slot in slots):
        raise RequestError("The model was unloaded meanwhile.", status=409, code="model_unloaded")
