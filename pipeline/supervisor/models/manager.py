"""The declared models: which are loaded, and the steps that load, replace and unload them.

Those steps are generators. They yield while they wait, so that the supervisor's loop goes on.
"""

import itertools
import logging
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from pipeline.config import Config, ModelEntry, Settings
from pipeline.errors import ModelDoesNotFitError, RequestError, StageDiedError, StartupError
from pipeline.messages.control import ModelCommand
from pipeline.messages.status import ModelStatus
from pipeline.planning.memory import InUse, combined, least_use, plan_memory
from pipeline.planning.model_info import ModelInfo
from pipeline.supervisor.background import in_thread
from pipeline.supervisor.models.instance import ModelInstance
from pipeline.supervisor.models.placement import DeviceAllocator
from pipeline.supervisor.models.resolve import find_model, naming
from pipeline.supervisor.processes.manager import ProcessManager

log = logging.getLogger(__name__)

Steps = Generator[None, None, None]


@dataclass(eq=False)
class _Slot:
    declared: ModelEntry
    instances: list[ModelInstance] = field(default_factory=list)  # starting, serving or draining
    serving: ModelInstance | None = None
    loading: bool = False
    cancelled: bool = False  # the load that is under way
    error: str | None = None
    lost: str = ""  # why it failed while it was serving

    def status(self) -> ModelStatus:
        status = ModelStatus(
            "failed" if self.error else "unloaded", error=self.error, lost=bool(self.lost)
        )
        status.memory = sum(instance.memory for instance in self.instances)
        if self.serving:
            status.state = "reloading" if self.loading else "loaded"
            status.serving = self.serving.number
        elif self.loading or self.instances:
            status.state = "loading" if self.loading else "unloading"
        return status


class ModelManager:
    def __init__(
        self, config: Config, process_manager: ProcessManager, allocator: DeviceAllocator
    ) -> None:
        self.revision = 0  # grows whenever requests must go elsewhere
        self.started = False
        self._config = config
        self._process_manager = process_manager
        self._allocator = allocator
        self._slots = {each.name: _Slot(each) for each in config.models}
        self._numbers = itertools.count(1)

    @property
    def instances(self) -> list[ModelInstance]:
        return [instance for slot in self._slots.values() for instance in slot.instances]

    @property
    def served(self) -> list[ModelInfo]:
        return [slot.serving.model for slot in self._slots.values() if slot.serving]

    def statuses(self) -> dict[str, ModelStatus]:
        return {name: slot.status() for name, slot in self._slots.items()}

    def start(self) -> Steps:
        """Raises StartupError if a model for the start cannot be loaded."""
        yield from self._load([s for s in self._slots.values() if s.declared.load_at_start])
        self.started = True
        yield from self._until_heard()

    def execute(self, command: ModelCommand) -> Steps:
        """Ends once every frontend has the outcome. Raises RequestError."""
        slot = self._slots[command.model]
        if not self.started or (slot.loading and command.action != "unload"):
            message = f"{'The model' if slot.loading else 'The server'} is already loading."
            raise RequestError(message, status=409, code="model_loading")
        if command.action == "load" and slot.serving:
            yield from self._until_heard()
            return
        earlier = list(slot.instances)
        if command.action == "unload":
            slot.cancelled, slot.error = slot.loading, None
            self._serve(slot, None)
        else:
            try:
                yield from self._load([slot])
            except StartupError as error:
                raise self._refusal(slot, error) from None
        while command.action != "load" and (slot.cancelled or set(earlier) & set(slot.instances)):
            yield
        while self._process_manager.is_exiting(
            [group for instance in earlier for group in instance.groups]
        ):
            yield
        yield from self._until_heard()

    def poll(self) -> None:
        """Removes the copies that have drained or failed. Raises if the last model is lost."""
        progress = self._process_manager.progress()
        for name, slot in self._slots.items():
            for instance in [each for each in slot.instances if each.capacity]:
                if failure := instance.failure:
                    if instance is slot.serving:
                        self._serve(slot, None)
                        slot.error = slot.lost = failure
                        self._end_if_all_is_lost(but=instance)
                        log.error("%s has failed, and is unloaded: %s", name, failure)
                    self._remove(slot, instance)
                elif instance.retired_at and all(
                    each.revision >= instance.retired_at
                    and instance.number not in each.busy_instances
                    for each in progress
                ):
                    log.info("%s: a copy has drained, and is unloaded", name)
                    self._remove(slot, instance)
        self._end_if_all_is_lost()

    def _end_if_all_is_lost(self, but: ModelInstance | None = None) -> None:
        slots = self._slots.values()
        lost = next((slot.lost for slot in slots if slot.lost), None)
        if lost and not any(slot.loading for slot in slots) and set(self.instances) <= {but}:
            raise StageDiedError(lost)

    def _load(self, slots: list[_Slot]) -> Steps:
        """All are placed, in order, before any starts. If one fails, none is left."""
        instances: dict[_Slot, ModelInstance] = {}
        with ExitStack() as always, ExitStack() as on_failure:
            for slot in slots:
                slot.loading, slot.error = True, None
                always.callback(_settle, slot)
            found = {slot: in_thread(find_model, slot.declared.settings) for slot in slots}
            # A killed process keeps its memory and its device until it has exited.
            while (
                not all(each.done() for each in found.values())
                or self._process_manager.is_exiting()
            ):
                yield from _pause(slots)
            for slot in slots[:1]:  # its fault comes first, though nothing is kept for it
                with naming(slot.declared.name, self._config):
                    found[slot].result()
            least = {slot: self._least(slot, found[slot]) for slot in slots[1:]}
            for slot in slots:
                least.pop(slot, None)
                with naming(slot.declared.name, self._config):
                    instances[slot] = self._place(
                        slot, *found[slot].result(), combined(least.values())
                    )
                on_failure.callback(self._remove, slot, instances[slot])
            while not all(instance.ready for instance in instances.values()):
                yield from _pause(slots)
                for slot, instance in instances.items():
                    with naming(slot.declared.name, self._config):
                        if failure := instance.failure:
                            raise StartupError(failure)
            on_failure.pop_all()
        for slot, instance in instances.items():
            instance.open()
            self._serve(slot, instance)
            log.log(
                logging.INFO if self.started else logging.DEBUG, "%s is loaded", slot.declared.name
            )

    def _least(self, slot: _Slot, found: Future[tuple[Settings, ModelInfo]]) -> InUse:
        """The memory that the models before it must leave. Placing it will report any fault."""
        with naming(slot.declared.name, self._config):
            settings, model = found.result()
            with suppress(ModelDoesNotFitError):
                return least_use(
                    self._config, settings, model.architecture, self._allocator.devices(settings)
                )
        return InUse()

    def _place(
        self, slot: _Slot, settings: Settings, model: ModelInfo, reserved: InUse
    ) -> ModelInstance:
        used = combined(instance.in_use() for instance in self.instances)
        devices = self._allocator.devices(settings)
        plan = plan_memory(self._config, settings, model.architecture, devices, used, reserved)
        taken = [
            placement
            for x in self.instances
            if x not in slot.instances
            for placement in x.placements
        ]
        placements = self._allocator.allocate(
            settings, taken, [b for x in slot.instances for b in x.placements]
        )
        instance = ModelInstance(
            next(self._numbers), settings, model, plan, placements, self._process_manager
        )
        slot.instances.append(instance)
        self._process_manager.add(instance.groups)
        return instance

    def _serve(self, slot: _Slot, instance: ModelInstance | None) -> None:
        self.revision += 1
        if slot.serving:
            slot.serving.retired_at = self.revision
        slot.serving, slot.lost = instance, ""

    def _remove(self, slot: _Slot, instance: ModelInstance) -> None:
        slot.instances.remove(instance)
        self._process_manager.remove(instance.groups)

    def _until_heard(self) -> Steps:
        self.revision = revision = self.revision + 1
        while any(each.revision < revision for each in self._process_manager.progress()):
            yield

    def _refusal(self, slot: _Slot, error: StartupError) -> RequestError:
        name, cause = slot.declared.name, error.__cause__ or error
        log.error("%s could not be loaded: %s", name, cause)
        message = f"The model {name!r} could not be loaded: {cause}."
        if not isinstance(cause, ModelDoesNotFitError):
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
